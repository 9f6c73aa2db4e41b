/*
 * Read before each of Lua's C files. Wherever C leaves a result to the processor, the compiler or
 * the C library, this fixes the one that x86-64 gives with GCC and glibc. See `portable.rs`.
 */

#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A script can see how much memory its values take, and the bytes of its own code. */
#if !defined(__LP64__) || __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Lua scripts would give other results than on other members: build for x86-64 or arm64"
#endif

#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || __FLT_EVAL_METHOD__ != 0
#error "Lua scripts would round otherwise than on other members: take -ffast-math and -mfpmath out of CFLAGS"
#endif

/* Lua's configuration is read only once, so what is redefined below stays so. The first name keeps
 * the part that the `os` library needs in order to compile. */
#define loslib_c
#include "luaconf.h"
#undef loslib_c

/* It would be the C library's BUFSIZ, and it decides what the string functions allocate. */
#undef LUAL_BUFFERSIZE
#define LUAL_BUFFERSIZE 8192

/* Casts to integers. Out of range, x86-64 gives the least integer, and arm64 the nearest. */

static inline int portable_int(double number) {
  return fabs(number) < 0x1p31 ? (int)number : INT_MIN;
}

static inline long portable_long(double number) {
  return fabs(number) < 0x1p63 ? (long)number : LONG_MIN;
}

static inline unsigned long portable_unsigned_long(double number) {
  return number >= 0x1p63 ? portable_long(number - 0x1p63) ^ LONG_MIN : portable_long(number);
}

#undef lua_number2int
#undef lua_number2integer
#define lua_number2int(integer, number) ((integer) = portable_int(number))
#define lua_number2integer(integer, number) ((integer) = portable_long(number))

/* When rounding pushes a number into the form with an exponent, glibc's `%#g` drops the zeros that
 * other libraries keep: 999999.5 is `1.e+06`. So that case is spelled as `%#.0e`. The built-in
 * functions are the ones that the meter does not count. */
static inline int portable_print(char *buffer, const char *format, double number) {
  int width_end = __builtin_strcspn(format, ".eEfgG");
  char letter = format[__builtin_strlen(format) - 1];
  if ((letter == 'g' || letter == 'G') && __builtin_strchr(format, '#')) {
    int digits = format[width_end] == '.' ? atoi(format + width_end + 1) : 6;
    double limit = 10;
    while (--digits > 0) limit *= 10;
    if (limit - 0.5 <= fabs(number) && fabs(number) < limit) {
      char respelled[32];
      snprintf(respelled, sizeof respelled, "%.*s.0%c", width_end, format, letter == 'g' ? 'e' : 'E');
      return sprintf(buffer, respelled, number);
    }
  }
  return sprintf(buffer, format, number);
}

#undef lua_number2str
#define lua_number2str(buffer, number) snprintf(buffer, LUAI_MAXNUMBER2STR, LUA_NUMBER_FMT, number)

/* `string.format` is now the only code that hands `sprintf` a number, and its casts are in no macro.
 * So the cast only picks a branch here, which reads the argument again from that function's `L`
 * and `arg`. The other callers compile against this `arg`, which exists nowhere: one that took
 * such a branch would fail to link. */
extern int arg;
#define PORTABLE_ARGUMENT luaL_checknumber(L, arg)
#undef sprintf
#define sprintf(buffer, format, value)                                                   \
  _Generic((value),                                                                      \
      int: sprintf(buffer, format, portable_int(PORTABLE_ARGUMENT)),                     \
      long: sprintf(buffer, format, portable_long(PORTABLE_ARGUMENT)),                   \
      unsigned long: sprintf(buffer, format, portable_unsigned_long(PORTABLE_ARGUMENT)), \
      double: portable_print(buffer, format, PORTABLE_ARGUMENT),                         \
      default: sprintf(buffer, format, value))
struct lua_State;
double luaL_checknumber(struct lua_State *L, int arg);

/* Arithmetic. IEEE 754 fixes every result but the sign and payload of a NaN. */

__attribute__((cold)) double hedgerow_lua_nan(double left, double right);
double hedgerow_lua_pow(double base, double exponent);

static inline double portable_result(double result, double left, double right) {
  return isnan(result) ? hedgerow_lua_nan(left, right) : result;
}

/* `luaconf.h` has left these out, since no file has yet said that it is of Lua's core. */
#define luai_numadd(a, b) portable_result((a) + (b), a, b)
#define luai_numsub(a, b) portable_result((a) - (b), a, b)
#define luai_nummul(a, b) portable_result((a) * (b), a, b)
#define luai_numdiv(a, b) portable_result((a) / (b), a, b)
#define luai_nummod(a, b) portable_result((a) - floor((a) / (b)) * (b), a, b)
#define luai_numpow(a, b) hedgerow_lua_pow(a, b)
#define luai_numunm(a) (-(a))
#define luai_numeq(a, b) ((a) == (b))
#define luai_numlt(a, b) ((a) < (b))
#define luai_numle(a, b) ((a) <= (b))
#define luai_numisnan(a) isnan(a)

/* The functions of `math` that are exact in every C library. Rust code replaces the others. */

static inline double portable_floor(double x) { return isnan(x) ? x : floor(x); }
static inline double portable_ceil(double x) { return isnan(x) ? x : ceil(x); }
static inline double portable_sqrt(double x) { return portable_result(sqrt(x), x, x); }
static inline double portable_fmod(double x, double y) { return portable_result(fmod(x, y), x, y); }
static inline double portable_ldexp(double x, int by) { return portable_result(ldexp(x, by), x, x); }

static inline double portable_frexp(double x, int *exponent) {
  *exponent = 0;
  return isfinite(x) ? frexp(x, exponent) : portable_result(x, x, x);
}

static inline double portable_modf(double x, double *whole) {
  return isnan(x) ? (*whole = hedgerow_lua_nan(x, x)) : modf(x, whole);
}

#define floor portable_floor
#define ceil portable_ceil
#define sqrt portable_sqrt
#define fmod portable_fmod
#define ldexp portable_ldexp
#define frexp portable_frexp
#define modf portable_modf
#define pow hedgerow_lua_pow

/* Given `-nan(5)`, glibc keeps the sign and the payload, and musl drops both. */
static inline double portable_strtod(const char *text, char **end) {
  union { double number; uint64_t bits; } read = {strtod(text, end)};
  if (isnan(read.number)) {
    const char *open = memchr(text, '(', *end - text);
    char *close = NULL;
    uint64_t payload = open ? strtoull(open + 1, &close, 0) : 0;
    uint64_t is_negative = memchr(text, '-', *end - text) != NULL;
    read.bits = is_negative << 63 | 0xfffULL << 51;
    read.bits |= close && *close == ')' ? payload % (1ULL << 51) : 0;
  }
  return read.number;
}

#undef lua_str2number
#define lua_str2number portable_strtod
