/* Names the species for each line of four measurements. A line that ends in a species is also
   learnt from, and the weights are saved after each step.

       echo "39.1 18.7 181 3750" | ./app net.safetensors */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "net.h"

static const char *const names[] = NET_CLASS_NAMES;
static float samples[NET_BATCH_SIZE][NET_INPUT0_SIZE], labels[NET_BATCH_SIZE][NET_LABEL0_SIZE];

static int succeeded(int status) {
    if (status != NET_OK) fprintf(stderr, "%s\n", net_error(status));
    return status == NET_OK;
}

static int predict(net *model, const float *sample) {
    float shares[NET_OUTPUT0_SIZE];
    if (!succeeded(net_predict(model, 1, (const float *[]){sample}, (float *[]){shares}))) return 0;
    int best = 0;
    for (int i = 1; i < NET_CLASS_COUNT; i++)
        if (shares[i] > shares[best]) best = i;
    printf("%s %.2f\n", names[best], shares[best]);
    return 1;
}

/* Returns 0 if no class has that name. */
static int set_one_hot(float *label, const char *name) {
    int found = 0;
    for (int i = 0; i < NET_CLASS_COUNT; i++) {
        label[i] = strcmp(name, names[i]) == 0;
        found += label[i];
    }
    return found;
}

static void learn(net *model, const char *path) {
    float loss;
    int status = net_train(model, (const float *[]){samples[0]}, (const float *[]){labels[0]}, &loss);
    if (succeeded(status) && succeeded(net_save(model, path))) printf("saved at loss %.4f\n", loss);
}

int main(int argc, char **argv) {
    const char *path = argc > 1 ? argv[1] : "net.safetensors";
    net *model;
    if (!succeeded(net_open(&model, path, 1))) return EXIT_FAILURE;

    char line[200];
    int count = 0; /* of the labelled samples that wait for a step */
    while (fgets(line, sizeof line, stdin)) {
        char species[40] = "";
        float *x = samples[count];
        if (sscanf(line, "%f %f %f %f %39s", x, x + 1, x + 2, x + 3, species) < 4) continue;
        if (predict(model, x) && set_one_hot(labels[count], species)) count++;
        if (count == NET_BATCH_SIZE) {
            learn(model, path);
            count = 0;
        }
    }
    net_close(model);
    return EXIT_SUCCESS;
}
