// Calls the C API well and badly, on the artifacts of examples/decode.ow and of the graphs here.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "opweld.h"

static void expect(bool holds, const char *what) {
    if (!holds) {
        fprintf(stderr, "failed: %s (last error: %s)\n", what, opweld_last_error());
        exit(1);
    }
}

#define EXPECT(condition) expect(condition, #condition)
#define REFUSED(call, words) expect(!(call) && strstr(opweld_last_error(), words), #call)

static OpweldModule *load_from_memory(const char *path) {
    static char bytes[1 << 20];
    FILE *file = fopen(path, "rb");
    size_t len = fread(bytes, 1, sizeof bytes, file);
    fclose(file);
    REFUSED(opweld_load_bytes(bytes, len - 1), "damaged");
    OpweldModule *module = opweld_load_bytes(bytes, len);
    memset(bytes, 0, len);
    return module;
}

static void *allocate(void *total, size_t bytes) {
    *(size_t *)total += bytes;
    return malloc(bytes);
}

static void call_with_a_late_shape(const char *path) {
    OpweldModule *module = opweld_load(path);
    float x[] = {2, -1, 5};
    OpweldTensor in = {x, OPWELD_F32, 1, {3}}, out;
    size_t total = 0;
    REFUSED(opweld_output_shapes(module, &in, 1, &out, 1), "opweld_run_allocating");
    EXPECT(opweld_run_allocating(module, &in, 1, &out, 1, allocate, &total));
    EXPECT(total == 8 && out.shape[0] == 2 && ((float *)out.data)[0] == 5);
    free(out.data);
    x[0] = x[2] = 0;
    EXPECT(opweld_run_allocating(module, &in, 1, &out, 1, allocate, &total));
    EXPECT(out.shape[0] == 0 && !out.data);
    opweld_free(module);
}

static float add_to(OpweldSession *session, float x) {
    OpweldTensor in = {&x, OPWELD_F32, 1, {1}}, out;
    size_t total = 0;
    EXPECT(opweld_session_run(session, &in, 1, &out, 1, allocate, &total));
    float sum = *(float *)out.data;
    free(out.data);
    return sum;
}

static void keep_state(const char *path) {
    OpweldModule *module = opweld_load(path);
    OpweldSession *session = opweld_session_new(module);
    EXPECT(add_to(session, 1) == 1 && add_to(session, 2) == 3);
    OpweldSession *copy = opweld_session_copy(session);
    REFUSED(opweld_session_truncate(session, 3), "at most 2");
    EXPECT(opweld_session_truncate(session, 1) && add_to(session, 4) == 5);
    EXPECT(add_to(copy, 8) == 11 && opweld_session_length(copy) == 3);
    EXPECT(opweld_session_reset(copy) && add_to(copy, 16) == 16);
    REFUSED(opweld_session_reset(NULL), "a session");
    opweld_session_free(session);
    opweld_session_free(copy);
    opweld_free(module);
}

int main(int argc, char **argv) {
    EXPECT(argc == 4 && opweld_abi_version() == OPWELD_ABI_VERSION);
    EXPECT(opweld_dtype_bytes(OPWELD_BF16) == 2 && opweld_dtype_bytes(0) == 0);
    REFUSED(opweld_load(NULL), "NULL");
    REFUSED(opweld_load("absent.owa"), "cannot read absent.owa");
    REFUSED(opweld_load(argv[0]), "not an opweld artifact");
    REFUSED(opweld_load_mapped(argv[0]), "not an opweld artifact");
    OpweldModule *module = load_from_memory(argv[1]);

    OpweldPort port;
    EXPECT(opweld_input_count(module) == 6 && opweld_output_count(module) == 3);
    EXPECT(opweld_output(module, 1, &port) && !strcmp(port.name, "new_keys"));
    EXPECT(!strcmp(port.type_text, "f32[heads, capacity, 16]") && port.dtype == OPWELD_F32);
    EXPECT(port.rank == 3 && port.shape[1] == OPWELD_SYMBOLIC && port.shape[2] == 16);
    REFUSED(opweld_input(module, 6, &port), "below 6");
    REFUSED(opweld_input(NULL, 0, &port), "a module");
    EXPECT(opweld_set_threads(module, 3) && opweld_threads(module) == 3);
    REFUSED(opweld_set_threads(module, 0), "at least 1");

    static float token[16] = {1, 2}, keys[32], values[32], y[17];
    int64_t position = 0;
    OpweldTensor row = {token, OPWELD_F32, 3, {1, 1, 16}};
    OpweldTensor in[6] = {row, row, row, {keys, OPWELD_F32, 3, {1, 2, 16}},
                          {values, OPWELD_F32, 3, {1, 2, 16}}, {&position, OPWELD_I64, 1, {1}}};
    OpweldTensor out[3] = {{.data = y + 1}, {.data = keys}, {.data = values}};
    EXPECT(opweld_output_shapes(module, in, 6, out, 3) && out[2].shape[1] == 2);
    EXPECT(opweld_run(module, in, 6, out, 3) && y[0] == 0 && y[2] == 2 && keys[1] == 2);

    size_t needed = 0;
    EXPECT(opweld_memory_needed(module, in, 6, &needed) && needed >= 80 * sizeof(float));
    EXPECT(opweld_memory_held(module) > 0 && opweld_release_memory(module));
    EXPECT(opweld_memory_held(module) == 0 && opweld_set_memory_limit(module, needed - 1));
    REFUSED(opweld_run(module, in, 6, out, 3), "raise the limit");
    EXPECT(opweld_set_memory_limit(module, needed) && opweld_run(module, in, 6, out, 3));
    EXPECT(opweld_set_memory_limit(module, SIZE_MAX));

    OpweldCancellation *cancellation = opweld_cancellation_new();
    opweld_watch(cancellation);
    EXPECT(opweld_run(module, in, 6, out, 3));
    opweld_cancel(cancellation);
    REFUSED(opweld_run(module, in, 6, out, 3), "interrupted");
    opweld_watch(NULL);
    opweld_cancellation_free(cancellation);

    REFUSED(opweld_run(module, in, 5, out, 3), "5 tensor(s)");
    REFUSED(opweld_run(module, in, 6, out, 2), "3 output(s)");
    REFUSED(opweld_run(module, NULL, 6, out, 3), "NULL");
    position = 2;
    REFUSED(opweld_run(module, in, 6, out, 3), "out of range");
    out[2].data = keys;
    REFUSED(opweld_run(module, in, 6, out, 3), "apart from");
    out[0].shape[2] = 8;
    REFUSED(opweld_run(module, in, 6, out, 3), "output `y`: expected f32[1, 1, 16]");
    in[0].data = NULL;
    REFUSED(opweld_run(module, in, 6, out, 3), "the data of `q`");
    in[3].shape[1] = in[4].shape[1] = SIZE_MAX;
    REFUSED(opweld_output_shapes(module, in, 6, out, 3), "cannot allocate");
    in[0].dtype = 99;
    REFUSED(opweld_run(module, in, 6, out, 3), "a dtype");
    in[0] = (OpweldTensor){token, OPWELD_F32, 17, {0}};
    REFUSED(opweld_run(module, in, 6, out, 3), "16 axes");

    REFUSED(opweld_session_new(module), "no state");
    opweld_free(module);
    opweld_free(NULL);
    call_with_a_late_shape(argv[2]);
    keep_state(argv[3]);
    puts("the C API passed");
}
