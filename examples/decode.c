// Decodes with a KV cache that is updated in place, and checks each step against plain C.
//
//   opweld compile examples/decode.ow -o decode.owa && ./decode decode.owa

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "opweld.h"

enum { HEADS = 4, STEPS = 40, DEPTH = 16 };

static float q[STEPS][HEADS][DEPTH], k[STEPS][HEADS][DEPTH], v[STEPS][HEADS][DEPTH];
static _Alignas(OPWELD_ALIGNMENT) float y[HEADS][DEPTH];
static float keys[HEADS][STEPS][DEPTH], values[HEADS][STEPS][DEPTH];

static void must(bool succeeded) {
    if (!succeeded) {
        fprintf(stderr, "error: %s\n", opweld_last_error());
        exit(1);
    }
}

static OpweldTensor rows(void *data, size_t count) {
    return (OpweldTensor){data, OPWELD_F32, 3, {HEADS, count, DEPTH}};
}

static double attend(int step, int head, int column) {
    double total = 0, sum = 0;
    for (int past = 0; past <= step; past++) {
        double score = 0;
        for (int i = 0; i < DEPTH; i++) score += q[step][head][i] * k[past][head][i];
        double weight = exp(score / sqrt(DEPTH));
        total += weight;
        sum += weight * v[past][head][column];
    }
    return sum / total;
}

int main(int argc, char **argv) {
    OpweldModule *module = opweld_load(argc > 1 ? argv[1] : "decode.owa");
    must(module);
    for (int64_t step = 0; step < STEPS; step++) {
        // Stand-ins for a token's projections, which depend on the last step's result.
        for (int head = 0; head < HEADS; head++) {
            for (int i = 0; i < DEPTH; i++) {
                q[step][head][i] = y[head][i] + sinf(step + 3 * head + i);
                k[step][head][i] = cosf(2 * step + head - i);
                v[step][head][i] = sinf(step * i + head);
            }
        }
        OpweldTensor inputs[] = {rows(q[step], 1),  rows(k[step], 1),    rows(v[step], 1),
                                 rows(keys, STEPS), rows(values, STEPS), {&step, OPWELD_I64, 1, {1}}};
        // The new cache goes where the old one is, so only one row of each head is written.
        OpweldTensor outputs[] = {{.data = y}, {.data = keys}, {.data = values}};
        must(opweld_output_shapes(module, inputs, 6, outputs, 3));
        must(opweld_run(module, inputs, 6, outputs, 3));

        for (int head = 0; head < HEADS; head++) {
            for (int i = 0; i < DEPTH; i++) {
                if (!(fabs(y[head][i] - attend(step, head, i)) < 1e-5)) {
                    fprintf(stderr, "step %d is wrong\n", (int)step);
                    return 1;
                }
            }
        }
    }
    printf("decoded %d steps\n", STEPS);
    opweld_free(module);
}
