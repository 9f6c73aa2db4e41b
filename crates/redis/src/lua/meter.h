/*
 * Read before each of Lua's C files, after `portable.h`. It counts the work within instructions, which
 * grows with the strings and tables that they touch. See `meter.rs`.
 */

#include <limits.h>
#include <stdlib.h>
#include <string.h>

/* Their macros are read only once, so what is redefined below stays so. */
#define lua_lock(L) ((void)0)
#define lua_unlock(L) (--hedgerow_lua_credit < 0 ? (void)((L)->hookcount = 1) : (void)0)
#include "lstate.h"
#include "ltable.h"

/* The steps that this thread's script has left. Below zero it has lost, and nothing that it does counts any
 * more. The hook then comes at the next jump or call, and whatever could take long gives a wrong result at
 * once instead. Every file defines these two, and the linker keeps one of each. */
__attribute__((weak, tls_model("initial-exec"))) _Thread_local long hedgerow_lua_credit = LONG_MAX;

__attribute__((weak)) long *hedgerow_lua_meter(void) { return &hedgerow_lua_credit; }

static inline void meter_step(void) { hedgerow_lua_credit--; }

/* Takes the steps, and returns whether there were that many. */
static inline int meter_affords(size_t steps) { return (hedgerow_lua_credit -= steps) >= 0; }

static inline int meter_affords_text(const char *text, size_t bytes_per_step) {
  return hedgerow_lua_credit >= 0 && meter_affords(4 + strlen(text) / bytes_per_step);
}

/* Passing over a table's empty places, its colliding keys, a function's arguments, or its callers. */
#undef ttisnil
#define ttisnil(value) (meter_step(), ttype(value) == LUA_TNIL)
#undef gnext
#define gnext(node) (*(meter_step(), &(node)->i_key.nk.next))
#undef setobjs2s
#define setobjs2s(L, to, from) { meter_step(); setobj(L, to, from) }
#undef f_isLua
#define f_isLua(frame) (meter_step(), !ci_func(frame)->c.isC)

/* Making a string that is there already, which allocates nothing. Short ones are always found, since Lua counts
 * on finding its messages while it handles an error. */
static inline int meter_memcmp(const void *left, const void *right, size_t bytes) {
  return meter_affords(1 + bytes / 8) || bytes < 256 ? memcmp(left, right, bytes) : 1;
}

static inline int meter_strcoll(const char *left, const char *right) {
  return meter_affords_text(left, 32) ? strcoll(left, right) : 1;
}

static inline double meter_strtod(const char *text, char **end) {
  return meter_affords_text(text, 1) ? portable_strtod(text, end) : (*end = (char *)text, 0);
}

static inline unsigned long meter_strtoul(const char *text, char **end, int base) {
  return meter_affords_text(text, 1) ? strtoul(text, end, base) : (*end = (char *)text, 0);
}

static inline size_t meter_length(size_t bytes) { return meter_affords(bytes / 32), bytes; }

/* The collector searches the mode of every weak table. */
static inline char *meter_strchr(const char *text, int wanted) {
  return meter_affords_text(text, 16) ? strchr(text, wanted) : memchr(text, wanted, strnlen(text, 256) + 1);
}

#undef strlen
#define strlen(text) meter_length(strlen(text))
#undef strcspn
#define strcspn(text, stops) meter_length(strcspn(text, stops))
#undef strchr
#define strchr meter_strchr
#undef memcmp
#define memcmp meter_memcmp
#undef strcoll
#define strcoll meter_strcoll
#undef strtoul
#define strtoul meter_strtoul
#undef lua_str2number
#define lua_str2number meter_strtod
