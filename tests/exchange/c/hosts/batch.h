/* What the test programs share: a check that ends them, and a batch for conftest.py's model. */
#include <stdio.h>
#include <stdlib.h>

#include "net.h"

#define REQUIRE(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))

static void fail(int line, const char *condition) {
    fprintf(stderr, "line %d: %s\n", line, condition);
    exit(100);
}

static float words[NET_BATCH_SIZE * NET_INPUT0_SIZE], pixels[NET_BATCH_SIZE * NET_INPUT1_SIZE];
static float classes[NET_BATCH_SIZE * NET_LABEL0_SIZE];
static const float *const inputs[] = {words, pixels}, *const labels[] = {classes};

static void fill_batch(void) {
    for (int i = 0; i < NET_BATCH_SIZE * NET_INPUT0_SIZE; i++) words[i] = i * 7 % 10;
    for (int i = 0; i < NET_BATCH_SIZE * NET_INPUT1_SIZE; i++) pixels[i] = i * i % 17 - 8;
    for (int i = 0; i < NET_BATCH_SIZE; i++) classes[i * NET_LABEL0_SIZE + i % NET_LABEL0_SIZE] = 1;
}

static inline int predict(net *model) {
    float scores[NET_BATCH_SIZE * NET_OUTPUT0_SIZE], *const outputs[] = {scores};
    return net_predict(model, NET_BATCH_SIZE - 1, inputs, outputs);
}
