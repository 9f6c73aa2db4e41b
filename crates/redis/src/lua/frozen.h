/* Read before each of Lua's C files, after `meter.h`. It makes tables read-only. See `frozen.rs`. */

#include "ldebug.h"

/* The collector neither uses nor clears this bit of an object's marks. */
#define FROZEN_MARK 0x80

__attribute__((weak)) int hedgerow_lua_set_frozen(Table *table, int is_frozen) {
  int was_frozen = (table->marked & FROZEN_MARK) != 0;
  table->marked = is_frozen ? table->marked | FROZEN_MARK : table->marked & ~FROZEN_MARK;
  return was_frozen;
}

static inline Table *writable(lua_State *L, Table *table) {
  if (table->marked & FROZEN_MARK) luaG_runerror(L, "Attempt to modify a readonly table");
  return table;
}

static inline TValue *checked_set(lua_State *L, Table *table, const TValue *key) {
  return luaH_set(L, writable(L, table), key);
}

static inline TValue *checked_setnum(lua_State *L, Table *table, int key) {
  return luaH_setnum(L, writable(L, table), key);
}

/* Every assignment asks one of those two functions for its place, so their callers get the checked ones. The file
 * that defines them must keep the names. It alone defines `ltable_c`, as nothing, which tells the cases apart. */
#define JOINED(name, file) name##_in_##file
#define BY_FILE(name, file) JOINED(name, file)
#define luaH_set BY_FILE(set, ltable_c)
#define set_in_ luaH_set
#define set_in_ltable_c checked_set
#define luaH_setnum BY_FILE(setnum, ltable_c)
#define setnum_in_ luaH_setnum
#define setnum_in_ltable_c checked_setnum
