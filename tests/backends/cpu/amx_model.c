/* AMX's instructions as Intel's manual defines them. What would fault on the processor is counted. */

#include <math.h>
#include <stdint.h>
#include <string.h>

enum { TILES = 8, ROWS = 16, ROW_BYTES = 64 };

static _Thread_local struct {
    int rows, bytes; /* 0 until the tile is configured */
    uint8_t data[ROWS][ROW_BYTES];
} tiles[TILES];

_Atomic int64_t amx_faults, amx_products;

static int holds(int condition) {
    amx_faults += !condition;
    return condition;
}

void amx_tilerelease(void) { memset(tiles, 0, sizeof tiles); }

void amx_ldtilecfg(const uint8_t *config) {
    amx_tilerelease();
    for (int i = 0; i < 64; i++)
        if (!(i >= 16 && i < 32) && !(i >= 48 && i < 56)) holds(config[i] == (i == 0));
    for (int t = 0; t < TILES; t++) {
        int rows = config[48 + t], bytes = config[16 + 2 * t] | config[17 + 2 * t] << 8;
        if (holds(rows <= ROWS && bytes <= ROW_BYTES && !rows == !bytes))
            tiles[t].rows = rows, tiles[t].bytes = bytes;
    }
}

static int usable(uint8_t t) { return holds(t < TILES && tiles[t].rows && tiles[t].bytes % 4 == 0); }

void amx_tileloadd64(uint8_t t, const char *base, int64_t stride) {
    for (int i = 0; usable(t) && i < tiles[t].rows; i++) memcpy(tiles[t].data[i], base + i * stride, tiles[t].bytes);
}

void amx_tileloaddt164(uint8_t t, const char *base, int64_t stride) { amx_tileloadd64(t, base, stride); }

void amx_tilestored64(uint8_t t, char *base, int64_t stride) {
    for (int i = 0; usable(t) && i < tiles[t].rows; i++) memcpy(base + i * stride, tiles[t].data[i], tiles[t].bytes);
}

static int multipliable(uint8_t c, uint8_t a, uint8_t b) {
    amx_products++;
    return usable(c) && usable(a) && usable(b) && holds(c != a && c != b && a != b) &&
           holds(tiles[c].rows == tiles[a].rows && tiles[c].bytes == tiles[b].bytes &&
                 tiles[a].bytes == 4 * tiles[b].rows);
}

#define BYTE_PRODUCT(name, A, B)                                                                  \
    void amx_##name(uint8_t c, uint8_t a, uint8_t b) {                                            \
        if (!multipliable(c, a, b)) return;                                                       \
        for (int m = 0; m < tiles[c].rows; m++)                                                   \
            for (int n = 0; n < tiles[c].bytes; n += 4) {                                         \
                uint32_t sum;                                                                     \
                memcpy(&sum, &tiles[c].data[m][n], 4);                                            \
                for (int k = 0; k < tiles[a].bytes; k++)                                          \
                    sum += (A)tiles[a].data[m][k] * (B)tiles[b].data[k / 4][n + k % 4];           \
                memcpy(&tiles[c].data[m][n], &sum, 4);                                            \
            }                                                                                     \
    }

BYTE_PRODUCT(tdpbssd, int8_t, int8_t)
BYTE_PRODUCT(tdpbsud, int8_t, uint8_t)
BYTE_PRODUCT(tdpbusd, uint8_t, int8_t)
BYTE_PRODUCT(tdpbuud, uint8_t, uint8_t)

static float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }

/* A float from its top `size` bytes. */
static float number(const uint8_t *at, int size) {
    float x = 0;
    memcpy((char *)&x + 4 - size, at, size);
    return flushed(x);
}

void amx_tdpbf16ps(uint8_t c, uint8_t a, uint8_t b) {
    if (!multipliable(c, a, b)) return;
    for (int m = 0; m < tiles[c].rows; m++)
        for (int n = 0; n < tiles[c].bytes; n += 4) {
            float chains[2] = {0, 0}; /* of the even and the odd values of k */
            for (int k = 0; k < tiles[a].bytes / 2; k++) {
                float x = number(&tiles[a].data[m][2 * k], 2), y = number(&tiles[b].data[k / 2][n + k % 2 * 2], 2);
                chains[k % 2] = flushed(fmaf(x, y, chains[k % 2]));
            }
            float sum = flushed(number(&tiles[c].data[m][n], 4) + flushed(chains[0] + chains[1]));
            memcpy(&tiles[c].data[m][n], &sum, 4);
        }
}
