/* Arm's dot products and x86's vdpbf16ps, as their manuals define them. Each adds to the sums at `c`. */

#include <math.h>
#include <stdint.h>

static int byte(const void *x, int i, int is_signed) { return is_signed ? ((int8_t *)x)[i] : ((uint8_t *)x)[i]; }

static void dot(uint32_t *c, void *a, void *b, int is_signed) {
    for (int i = 0; i < 16; i++) c[i / 4] += byte(a, i, is_signed) * byte(b, i, is_signed);
}

static void mmla(uint32_t *c, void *a, void *b, int a_signed, int b_signed) {
    for (int i = 0; i < 4; i++)
        for (int k = 0; k < 8; k++) c[i] += byte(a, i / 2 * 8 + k, a_signed) * byte(b, i % 2 * 8 + k, b_signed);
}

void model_sdot(uint32_t *c, void *a, void *b) { dot(c, a, b, 1); }
void model_udot(uint32_t *c, void *a, void *b) { dot(c, a, b, 0); }
void model_smmla(uint32_t *c, void *a, void *b) { mmla(c, a, b, 1, 1); }
void model_ummla(uint32_t *c, void *a, void *b) { mmla(c, a, b, 0, 0); }
void model_usmmla(uint32_t *c, void *a, void *b) { mmla(c, a, b, 0, 1); }

static double flush(double x) { return fabs(x) < 0x1p-126 ? copysign(0, x) : x; }

static float widen(uint16_t x) {
    union { uint32_t bits; float value; } wide = {(uint32_t)x << 16};
    return flush(wide.value);
}

void model_dpbf16ps(float *c, uint16_t *a, uint16_t *b) {
    for (int i = 0; i < 32; i++) c[i / 2] = flush(fmaf(widen(a[i ^ 1]), widen(b[i ^ 1]), flush(c[i / 2])));
}

/* x + y, cut toward zero, with its last bit set if anything was lost. */
static float add_to_odd(double x, double y) {
    double sum = x + y, lost = fabs(x) > fabs(y) ? x - sum + y : y - sum + x;
    if (!(fabs(sum) < 0x1p128) || flush(sum) == 0) return flush(sum);
    union { float value; uint32_t bits; } near = {sum};
    double rest = sum - near.value + lost;
    if (rest != 0 && near.bits % 2 == 0) near.bits += (rest > 0) == (sum > 0) ? 1 : -1;
    return near.value;
}

void model_bfmmla(float *c, uint16_t *a, uint16_t *b) {
    for (int i = 0; i < 4; i++)
        for (int k = 0; k < 4; k += 2) {
            uint16_t *x = a + i / 2 * 4 + k, *y = b + i % 2 * 4 + k;
            float first = flush((double)widen(x[0]) * widen(y[0])), second = flush((double)widen(x[1]) * widen(y[1]));
            c[i] = add_to_odd(flush(c[i]), add_to_odd(first, second));
        }
}
