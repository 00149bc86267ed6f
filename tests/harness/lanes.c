/* Runs a kernel with a stack for each lane, and supplies AMD's intrinsics.

   A lane runs alone until it reaches an operation that needs its whole wavefront, and a wavefront until it
   reaches a barrier. The order of both changes with each turn, so a missing barrier gives wrong numbers.
   A `line` is a line of the kernel's IR. */

#undef _FORTIFY_SOURCE /* which forbids a jump to another stack */
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

enum { MAX_LANES = 1024, STACK = 8 << 20, SHARED = 160 << 10, END = -1 };
enum Element { I4, U4, I8, U8, E4M3, E5M2, E4M3Z, E5M2Z, F16, BF16, F32, F64 };
enum Stop { DONE, BARRIER, MEET, PERMUTE, UNIFORM, PRODUCT };

typedef struct { uintptr_t start, end; } Range;
typedef struct { int32_t row, col; } Place;
/* `cdna` says whose arithmetic it has, or is 0 if none is published. A lane has `factors` elements of B. */
typedef struct { int32_t cdna, a_type, b_type, side, k, factors, sparse; Place *a, *b, *d; } Product;

typedef struct {
    jmp_buf resume;
    enum Stop stop;
    int line;
    uint64_t value, result;
    uint32_t source, indices;
    const Product *product;
    void *a, *b, *sums;
} Lane;

static Lane lanes[MAX_LANES], *self;
static char *stacks;
static _Alignas(16) char shared[SHARED];
static jmp_buf scheduler, abandon;
static void (*kernel)(void *);
static Range arguments, *allocations;
static int allocation_count, wave_size;
static uint32_t group[3], shared_bytes, turn;
static const char *fault;
int harness_fault_line;

static void fail(int line, const char *message) {
    harness_fault_line = line, fault = message;
    _longjmp(abandon, 1);
}

static uint64_t stop(int line, enum Stop why) {
    self->line = line, self->stop = why;
    if (!_setjmp(self->resume)) _longjmp(scheduler, 1);
    return self->result;
}

/* Intrinsics */

uint32_t harness_workitem_id_x(int line) { return self - lanes; }
uint32_t harness_workgroup_id_x(int line) { return group[0]; }
uint32_t harness_workgroup_id_y(int line) { return group[1]; }
uint32_t harness_workgroup_id_z(int line) { return group[2]; }
void harness_s_barrier(int line) { stop(line, BARRIER); }
void harness_wave_barrier(int line) { stop(line, MEET); }

uint32_t harness_ds_bpermute(int line, uint32_t address, uint32_t value) {
    self->source = address / 4 % wave_size, self->value = value;
    return stop(line, PERMUTE);
}

uint32_t harness_readlane_i32(int line, uint32_t value, uint32_t lane) {
    return harness_ds_bpermute(line, 4 * lane, value);
}

uint32_t harness_mov_dpp_i32(int line, uint32_t value, uint32_t control, uint32_t rows, uint32_t banks, char bound) {
    if (control > 0xFF || rows != 15 || banks != 15) fail(line, "not a permutation of four lanes");
    int lane = self - lanes;
    return harness_ds_bpermute(line, 4 * (lane - lane % 4 + (control >> lane % 4 * 2 & 3)), value);
}

uint64_t harness_readfirstlane_i64(int line, uint64_t value) {
    self->value = value;
    return stop(line, UNIFORM);
}

void harness_product(int line, const Product *product, void *a, void *b, void *sums, uint32_t indices) {
    self->product = product, self->a = a, self->b = b, self->sums = sums, self->indices = indices;
    stop(line, PRODUCT);
}

/* Memory: each access asks where its address is. */

static int holds(Range range, uintptr_t address, int size) {
    return range.start <= address && address < range.end && size <= range.end - address;
}

void *harness_reach(int line, int space, uintptr_t address, int size, int align, void *zero) {
    if (address % align) fail(line, "a misaligned access");
    if (space == 3) {
        if (!holds((Range){0, shared_bytes}, (uint32_t)address, size)) fail(line, "outside shared memory");
        return shared + (uint32_t)address;
    }
    int found = space == 4 ? holds(arguments, address, size) : zero && (void *)address == zero && size <= 16;
    for (int i = allocation_count - 1; space == 1 && !found && i >= 0; i--)
        found = holds(allocations[i], address, size);
    if (!found) fail(line, "outside the device's memory");
    return (void *)address;
}

/* Products. The rules for 16-bit floats are those of Xie et al. (arXiv 2511.10909).
   An instruction with no published rule is a chain of FMAs here, which says nothing of a chip's bits. */

static int least_exponent(enum Element type) {
    return type == E4M3 ? -6 : type == E4M3Z ? -7 : type == E5M2Z ? -15 : type == E5M2 || type == F16 ? -14 : -126;
}

static double float8(enum Element type, int bits) {
    int width = type == E4M3 || type == E4M3Z ? 3 : 2, size = bits & 0x7F;
    int exponent = size >> width, fraction = size & ((1 << width) - 1);
    if (type == E4M3 ? size == 0x7F : type == E5M2 ? size > 0x7C : bits == 0x80) return NAN;
    double x = ldexp(exponent ? fraction + (1 << width) : 2 * fraction, exponent - 1 + least_exponent(type) - width);
    return copysign(type == E5M2 && size == 0x7C ? INFINITY : x, bits >> 7 ? -1 : 1);
}

static double element(enum Element type, const void *elements, int i) {
    if (type <= U4) {
        int nibble = ((uint8_t *)elements)[i / 2] >> i % 2 * 4 & 15;
        return type == I4 ? (nibble ^ 8) - 8 : nibble;
    }
    if (type <= U8) return type == I8 ? ((int8_t *)elements)[i] : ((uint8_t *)elements)[i];
    if (type < F16) return float8(type, ((uint8_t *)elements)[i]);
    if (type >= F32) return type == F32 ? ((float *)elements)[i] : ((double *)elements)[i];
    int bits = ((uint16_t *)elements)[i], width = type == F16 ? 10 : 7, top = 0x7FFF >> width;
    int exponent = bits >> width & top, fraction = bits & ((1 << width) - 1);
    double size = exponent == top ? (fraction ? NAN : INFINITY)
                                  : ldexp(exponent ? fraction + (1 << width) : 2 * fraction, exponent - top / 2 - width);
    return bits >> 15 ? -size : size;
}

static float flush(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

static float cdna2_block(const double *a, const double *b, float c, int least) {
    float p[4], tiny = ldexpf(1, least);
    for (int i = 0; i < 4; i++)
        p[i] = flush((fabs(a[i]) < tiny ? 0 : (float)a[i]) * (fabs(b[i]) < tiny ? 0 : (float)b[i]));
    return flush(c + flush(flush(p[0] + p[1]) + flush(p[2] + p[3])));
}

static int exponent_of(double x, int least) { return x && ilogb(x) > least ? ilogb(x) : least; }
static double cut(double (*round)(double), double x, int place) { return ldexp(round(ldexp(x, -place)), place); }

static float cdna3_block(const double *a, const double *b, float c, int least) {
    double special = c, sum = 0;
    int top = -1000;
    for (int i = 0; i < 8; i++) {
        double p = a[i] * b[i];
        if (!(fabs(p) < 0x1p128)) special += p * INFINITY;
        else if (p) top = fmax(top, exponent_of(a[i], least) + exponent_of(b[i], least));
    }
    if (!isfinite(special)) return special;
    for (int i = 0; i < 8; i++) sum += cut(trunc, a[i] * b[i], top - 24);
    top = fmax(top, exponent_of(c, -126));
    sum = cut(floor, sum, top - 32) + cut(floor, c, top - 24);
    return cut(floor, sum, exponent_of(sum, -126) - 31);
}

static float cdna3_float8_block(const Product *m, const double *a, const double *b, float c) {
    double special = c, sums[2] = {0, 0};
    int tops[2] = {-1000, -1000}, least_a = least_exponent(m->a_type), least_b = least_exponent(m->b_type);
    for (int i = 0; i < 16; i++) {
        double p = a[i] * b[i];
        if (!isfinite(p)) special += p;
        else if (p) tops[i % 2] = fmax(tops[i % 2], exponent_of(a[i], least_a) + exponent_of(b[i], least_b));
    }
    if (!isfinite(special)) return special;
    for (int i = 0; i < 16; i++) sums[i % 2] += cut(trunc, a[i] * b[i], tops[i % 2] - 24);
    int top = fmax(tops[0], tops[1]), of_c = exponent_of(c, -126);
    double sum = cut(floor, sums[0], top - 24) + cut(floor, sums[1], top - 24);
    if (of_c < top - 25) c = 0;
    top = fmax(top, of_c);
    sum = cut(floor, sum, top - 32) + cut(floor, c, top - 24);
    return cut(floor, sum, exponent_of(sum, -126) - 31);
}

static void accumulate(const Product *m, const double *a, const double *b, int count, void *sums, int at) {
    float *single = (float *)sums + at;
    int least = least_exponent(m->a_type);
    if (m->a_type <= U8)
        for (int k = 0; k < count; k++) ((uint32_t *)sums)[at] += (int32_t)(a[k] * b[k]);
    else if (m->a_type == F64)
        for (int k = 0; k < count; k++) ((double *)sums)[at] = fma(a[k], b[k], ((double *)sums)[at]);
    else if (m->a_type == F32 || !m->cdna)
        for (int k = 0; k < count; k++) *single = fmaf(a[k], b[k], *single);
    else if (m->a_type < F16)
        for (int k = 0; k < count; k += 16) *single = cdna3_float8_block(m, a + k, b + k, *single);
    else if (m->cdna == 3)
        for (int k = 0; k < count; k += 8) *single = cdna3_block(a + k, b + k, *single, least);
    else {
        if (fabsf(*single) < 0x1p-126f) *single = 0;
        for (int k = 0; k < count; k += 4) *single = cdna2_block(a + k, b + k, *single, least);
    }
}

/* On RDNA3 two lanes hold each element. If they disagree, the sums that it meets are spoiled. */
static void put(double *place, double x, int is_copy) {
    *place = is_copy && memcmp(place, &x, sizeof x) ? 12345 : x;
}

static void multiply(Lane *wave) {
    const Product *m = wave->product;
    double rows[32][128], columns[32][128], met[128];
    int slots[32][128], sums = m->side * m->side / wave_size, count = m->k >> m->sparse;
    for (int n = 0; n < wave_size * m->factors; n++) {
        Lane *lane = wave + n / m->factors;
        int i = n % m->factors, is_copy = n >= m->side * m->k;
        Place a = m->a[n], b = m->b[n];
        put(&columns[b.col][b.row], element(m->b_type, lane->b, i), is_copy);
        if (!m->sparse) put(&rows[a.row][a.col], element(m->a_type, lane->a, i), is_copy);
        else if (i % 2 == 0) {
            int nibble = lane->indices >> i / 4 * 4 & 15;
            rows[a.row][a.col / 2] = element(m->a_type, lane->a, i / 2);
            slots[a.row][a.col / 2] = a.col / 4 * 4 + (nibble >> i % 4 & 3);
        }
    }
    for (int n = 0; n < wave_size * sums; n++) {
        Place d = m->d[n];
        for (int k = 0; m->sparse && k < count; k++) met[k] = columns[d.col][slots[d.row][k]];
        accumulate(m, rows[d.row], m->sparse ? met : columns[d.col], count, wave[n / sums].sums, n % sums);
    }
}

/* The scheduler */

static void live(void) {
    for (;;) {
        stop(END, DONE);
        kernel((void *)arguments.start);
    }
}

static void spawn(Lane *lane) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = stacks + (lane - lanes) * (size_t)STACK, .ss_size = STACK};
    context.uc_stack.ss_size -= (lane - lanes) % 64 * 320; /* or all would share a few lines of the cache */
    makecontext(&context, live, 0);
    self = lane;
    if (!_setjmp(scheduler)) setcontext(&context);
}

static void resume(Lane *lane) {
    self = lane;
    if (!_setjmp(scheduler)) _longjmp(lane->resume, 1);
}

static void run_to_barrier(Lane *wave) {
    do {
        turn = turn * 1103515245 + 12345;
        for (int i = 0; i < wave_size; i++) resume(wave + (i ^ (turn >> 16) % wave_size));
        for (Lane *lane = wave; lane < wave + wave_size; lane++) {
            if (lane->line != wave->line) fail(fmax(lane->line, wave->line), "not all lanes come here");
            if (wave->stop == UNIFORM && lane->value != wave->value) fail(wave->line, "the lanes disagree");
            lane->result = wave[wave->stop == PERMUTE ? lane->source : 0].value;
        }
        if (wave->stop == PRODUCT) multiply(wave);
    } while (wave->stop > BARRIER);
}

static void run_group(int waves) {
    memset(shared, 0xFF, shared_bytes);
    do {
        int backwards = turn >> 16 & 1;
        for (int i = 0; i < waves; i++) run_to_barrier(lanes + wave_size * (backwards ? waves - 1 - i : i));
        for (Lane *wave = lanes; wave < lanes + wave_size * waves; wave += wave_size)
            if (wave->line != lanes->line) fail(fmax(wave->line, lanes->line), "not all wavefronts come here");
    } while (lanes->stop != DONE);
}

/* Returns what went wrong, or null. */
const char *harness_run(void (*entry)(void *), Range *block, uint32_t *grid, int lane_count, int threads,
                        uint32_t shared_size, Range *memory, int memory_count) {
    static int spawned;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    if (!stacks) stacks = mmap(0, (size_t)MAX_LANES * STACK, PROT_READ | PROT_WRITE, flags, -1, 0);
    kernel = entry, arguments = *block, shared_bytes = shared_size, wave_size = lane_count, turn = 0;
    allocations = memory, allocation_count = memory_count;
    if (_setjmp(abandon)) {
        spawned = 0;
        return fault;
    }
    while (spawned < threads) spawn(lanes + spawned++);
    for (group[2] = 0; group[2] < grid[2]; group[2]++)
        for (group[1] = 0; group[1] < grid[1]; group[1]++)
            for (group[0] = 0; group[0] < grid[0]; group[0]++) run_group(threads / wave_size);
    return 0;
}
