/* Runs any model that was exported as net.o. Its arguments are commands, which it does in order:

       open WEIGHTS THREADS
       train RECORDS STEPS        reads raw records in order, and starts again at their end
       predict RECORDS SAMPLES TO reads records of inputs alone, and writes records of outputs
       save PATH
       continue INPUTS START COUNT TO   reads those positions of a sequence, and appends the output
       generate COUNT             continues it with the likeliest tokens
       peak                       reports the most memory that has been resident

   Each prints a line of JSON. The program's exit status is that of the call that failed. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "net.h"

static const size_t input_sizes[] = NET_INPUT_SIZES, output_sizes[] = NET_OUTPUT_SIZES;
static net *model;

static void check(int status) {
    if (status) {
        fprintf(stderr, "%s\n", net_error(status));
        net_close(model);
        exit(status);
    }
}

static void require(int condition, const char *what) {
    if (!condition) {
        perror(what);
        exit(100);
    }
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void allocate(float *arrays[], const size_t sizes[], int count, int samples) {
    for (int i = 0; i < count; i++)
        require((arrays[i] = malloc(sizeof(float) * sizes[i] * samples)) != NULL, "malloc");
}

static void release(float *arrays[], int count) {
    for (int i = 0; i < count; i++) free(arrays[i]);
}

static void read_sample(FILE *file, float *arrays[], const size_t sizes[], int count, int sample) {
    for (int i = 0; i < count; i++) {
        size_t read = fread(arrays[i] + sample * sizes[i], sizeof(float), sizes[i], file);
        require(read == sizes[i], "a record is cut short");
    }
}

static void predict(const char *records, int samples, const char *to) {
    float *inputs[NET_INPUT_COUNT], *outputs[NET_OUTPUT_COUNT];
    FILE *file = fopen(records, "rb"), *results = fopen(to, "wb");
    require(file && results, records);
    allocate(inputs, input_sizes, NET_INPUT_COUNT, samples);
    allocate(outputs, output_sizes, NET_OUTPUT_COUNT, samples);
    for (int sample = 0; sample < samples; sample++)
        read_sample(file, inputs, input_sizes, NET_INPUT_COUNT, sample);
    double start = now();
    check(net_predict(model, samples, (const float *const *)inputs, outputs));
    printf("{\"predict_seconds\": %.9f}\n", now() - start);
    for (int sample = 0; sample < samples; sample++)
        for (int i = 0; i < NET_OUTPUT_COUNT; i++)
            fwrite(outputs[i] + sample * output_sizes[i], sizeof(float), output_sizes[i], results);
    release(inputs, NET_INPUT_COUNT);
    release(outputs, NET_OUTPUT_COUNT);
    fclose(file);
    require(fclose(results) == 0, to);
}

#if NET_LABEL_COUNT
static void train(const char *records, int steps) {
    static const size_t label_sizes[] = NET_LABEL_SIZES;
    float *inputs[NET_INPUT_COUNT], *labels[NET_LABEL_COUNT], loss;
    FILE *file = fopen(records, "rb");
    require(file != NULL, records);
    allocate(inputs, input_sizes, NET_INPUT_COUNT, NET_BATCH_SIZE);
    allocate(labels, label_sizes, NET_LABEL_COUNT, NET_BATCH_SIZE);
    for (int step = 0; step < steps; step++) {
        double start = now(); /* with the reading, as `nntcli train` times a step */
        int next = getc(file);
        if (next == EOF) rewind(file);
        else ungetc(next, file);
        for (int sample = 0; sample < NET_BATCH_SIZE; sample++) {
            read_sample(file, inputs, input_sizes, NET_INPUT_COUNT, sample);
            read_sample(file, labels, label_sizes, NET_LABEL_COUNT, sample);
        }
        check(net_train(model, (const float *const *)inputs, (const float *const *)labels, &loss));
        printf("{\"loss\": %.9g, \"step_seconds\": %.9f}\n", loss, now() - start);
    }
    release(inputs, NET_INPUT_COUNT);
    release(labels, NET_LABEL_COUNT);
    fclose(file);
}
#endif

#ifdef NET_MAX_POSITIONS
static float scores[NET_POSITION_OUTPUT_SIZE];
static int next_position;

static void read_positions(const char *inputs, int start, int count, const char *to) {
    const size_t size = sizeof(float) * NET_POSITION_INPUT_SIZE;
    float *input = malloc(size * count);
    FILE *file = fopen(inputs, "rb"), *results = fopen(to, "ab");
    require(input && file && results && !fseek(file, size * start, SEEK_SET), inputs);
    require(fread(input, size, count, file) == (size_t)count, "the sequence is cut short");
    double begin = now();
    check(net_continue(model, start, count, input, scores));
    printf("{\"continue_seconds\": %.9f}\n", now() - begin);
    next_position = start + count;
    fwrite(scores, sizeof scores, 1, results);
    free(input);
    fclose(file);
    require(fclose(results) == 0, to);
}

static void generate(int count) {
    while (count--) {
        double start = now();
        int best = 0;
        for (int i = 1; i < NET_POSITION_OUTPUT_SIZE; i++)
            if (scores[i] > scores[best]) best = i;
        float token[NET_POSITION_INPUT_SIZE] = {best};
        check(net_continue(model, next_position++, 1, token, scores));
        printf("{\"token\": %d, \"token_seconds\": %.9f}\n", best, now() - start);
    }
}
#endif

/* getrusage would also count the process that this one was forked from. */
static void report_peak(void) {
    char line[256];
    long kibibytes;
    FILE *file = fopen("/proc/self/status", "r");
    require(file != NULL, "status");
    while (fgets(line, sizeof line, file))
        if (sscanf(line, "VmHWM: %ld", &kibibytes) == 1)
            printf("{\"peak_bytes\": %ld}\n", 1024 * kibibytes);
    fclose(file);
}

int main(int count, char **words) {
    for (char **word = words + 1; word < words + count;) {
        double start = now();
        if (!strcmp(*word, "open")) {
            net_close(model);
            check(net_open(&model, word[1], atoi(word[2])));
            printf("{\"open_seconds\": %.9f}\n", now() - start);
            word += 3;
        } else if (!strcmp(*word, "predict")) {
            predict(word[1], atoi(word[2]), word[3]);
            word += 4;
#if NET_LABEL_COUNT
        } else if (!strcmp(*word, "train")) {
            train(word[1], atoi(word[2]));
            word += 3;
        } else if (!strcmp(*word, "save")) {
            check(net_save(model, word[1]));
            printf("{\"save_seconds\": %.9f}\n", now() - start);
            word += 2;
#endif
#ifdef NET_MAX_POSITIONS
        } else if (!strcmp(*word, "continue")) {
            read_positions(word[1], atoi(word[2]), atoi(word[3]), word[4]);
            word += 5;
        } else if (!strcmp(*word, "generate")) {
            generate(atoi(word[1]));
            word += 2;
#endif
        } else if (!strcmp(*word, "peak")) {
            report_peak();
            word += 1;
        } else {
            fprintf(stderr, "unknown command: %s\n", *word);
            return 100;
        }
        fflush(stdout);
    }
    net_close(model);
    return 0;
}
