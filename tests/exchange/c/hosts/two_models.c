/* Trains several instances each of net.o and other.o at once. Each saves as N.safetensors. */
#include <pthread.h>

#include "batch.h"
#include "other.h"

enum { THREADS = 6, STEPS = 20 };

#define TRAIN_AND_SAVE(prefix, path)                                         \
    do {                                                                     \
        prefix *model;                                                       \
        REQUIRE(!prefix##_open(&model, #prefix ".safetensors", 2));          \
        for (int step = 0; step < STEPS; step++)                             \
            REQUIRE(!prefix##_train(model, inputs, labels, NULL));           \
        REQUIRE(!prefix##_save(model, path));                                \
        prefix##_close(model);                                               \
    } while (0)

static void *run(void *number) {
    char path[32];
    sprintf(path, "%d.safetensors", *(int *)number);
    if (*(int *)number % 2) TRAIN_AND_SAVE(other, path);
    else TRAIN_AND_SAVE(net, path);
    return NULL;
}

int main(void) {
    pthread_t threads[THREADS];
    int numbers[THREADS + 2];
    fill_batch();
    for (int i = 0; i < THREADS + 2; i++) numbers[i] = i;
    run(numbers);
    run(numbers + 1); /* these two ran alone */
    for (int i = 0; i < THREADS; i++)
        REQUIRE(!pthread_create(threads + i, NULL, run, numbers + 2 + i));
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    return 0;
}
