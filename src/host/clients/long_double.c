/* The server computes floats as long double, which Rust can neither compute with nor pass. */
#include <errno.h>
#include <float.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef long double number;
_Static_assert(sizeof(number) <= 16 && _Alignof(number) <= 16, "long double must fit LongDouble");

/* Returns whether the whole text is a number that is in range. */
int safestr_ld_parse(const char *text, number *output) {
    char *end;
    errno = 0;
    *output = strtold(text, &end);
    return end != text && !*end && !isnan(*output) && !(errno == ERANGE && (*output == 0 || isinf(*output)));
}

/* Sets output to lhs + sign * rhs, and returns whether that is finite. */
int safestr_ld_add(const number *lhs, int sign, const number *rhs, number *output) {
    *output = *lhs + sign * *rhs;
    return isfinite(*output);
}

int safestr_ld_compare(const number *lhs, const number *rhs) {
    return (*lhs > *rhs) - (*lhs < *rhs);
}

void safestr_ld_get_limit(int sign, number *output) { *output = sign * LDBL_MAX; }

/* Sets output to the integer part and the fraction of |value| in units of 2^-64, and returns whether
 * they are exact. */
int safestr_ld_split(const number *value, uint64_t output[2]) {
    number magnitude = fabsl(*value);
    if (!(magnitude < 0x1p63L)) return 0;
    output[0] = (uint64_t)magnitude;
    number fraction = (magnitude - output[0]) * 0x1p64L;
    output[1] = (uint64_t)fraction;
    return output[1] == fraction;
}

int safestr_ld_format(const number *value, const char *format, char *output, size_t size) {
    return snprintf(output, size, format, *value);
}

void safestr_ld_send_reply(const number *value, int (*reply)(void *, number), void *ctx) {
    reply(ctx, *value);
}
