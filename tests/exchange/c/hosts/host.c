/* A program that treats a model as awkward hosts do. Its argument names a scenario.

   Any that ends well has trained for STEPS steps and written result.safetensors, so that a test
   can compare that with an undisturbed run. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <fenv.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "batch.h"

enum { STEPS = 6, THREADS = 3, CALLER_STACK_BYTES = 32 << 10 };
static const char WEIGHTS[] = "net.safetensors", RESULT[] = "result.safetensors";

static net *open_model(void) {
    net *model;
    REQUIRE(net_open(&model, WEIGHTS, THREADS) == NET_OK);
    return model;
}

static void train(net *model, int steps) {
    for (int step = 0; step < steps; step++) {
        REQUIRE(net_train(model, inputs, labels, NULL) == NET_OK);
        REQUIRE(predict(model) == NET_OK);
    }
}

static void finish(net *model, int steps) {
    train(model, steps);
    REQUIRE(net_save(model, RESULT) == NET_OK);
    net_close(model);
}

static void undisturbed(void) { finish(open_model(), STEPS); }

/* With --wrap, these count the object's own calls, and can refuse them. */
static int threads_allowed = -1, mappings_made;
static size_t mapped_bytes, first_mapping_bytes;
static void *first_mapping;

int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);
void *__real_mmap(void *, size_t, int, int, int, off_t);
int __real_munmap(void *, size_t);

int __wrap_pthread_create(pthread_t *id, const pthread_attr_t *how, void *(*run)(void *),
                          void *argument) {
    return threads_allowed-- ? __real_pthread_create(id, how, run, argument) : EAGAIN;
}

void *__wrap_mmap(void *hint, size_t size, int access, int flags, int file, off_t offset) {
    void *address = __real_mmap(hint, size, access, flags, file, offset);
    if (address == MAP_FAILED) return address;
    if (!mappings_made++) first_mapping = address, first_mapping_bytes = size;
    mapped_bytes += size;
    return address;
}

int __wrap_munmap(void *address, size_t size) {
    mapped_bytes -= size;
    return __real_munmap(address, size);
}

typedef struct {
    long pages, files, threads;
} Usage;

/* It uses no stdio, whose buffers would change the result. */
static Usage usage(void) {
    char text[8192] = "";
    int status = open("/proc/self/status", O_RDONLY);
    REQUIRE(read(status, text, sizeof text - 1) > 0 && !close(status));
    Usage now = {0};
    now.pages = atol(strstr(text, "VmSize:") + strlen("VmSize:")) * 1024 / getpagesize();
    now.threads = atol(strstr(text, "Threads:") + strlen("Threads:"));
    for (int file = 0; file < 64; file++) now.files += fcntl(file, F_GETFD) >= 0;
    return now;
}

/* Linux may count a thread for a moment after it has been joined. */
static int usage_is(Usage expected) {
    for (int tries = 0; tries < 5000; tries++, usleep(1000)) {
        Usage now = usage();
        if (!memcmp(&now, &expected, sizeof now)) return 1;
    }
    return 0;
}

/* The C library keeps the stacks of ended threads, so an earlier run provides those. */
static Usage usage_at_rest(void) {
    Usage first = usage();
    net_close(open_model());
    first.pages = usage().pages;
    return first;
}

static void resources(void) {
    Usage before = usage_at_rest();
    mappings_made = 0;
    net *model = open_model();
    REQUIRE(mapped_bytes == NET_MEMORY_BYTES(THREADS) && first_mapping_bytes == mapped_bytes);
    static unsigned char is_resident[NET_MEMORY_BYTES(THREADS) / 4096 + 1];
    REQUIRE(!mincore(first_mapping, first_mapping_bytes, is_resident));
    for (size_t at = 0; at < first_mapping_bytes; at += getpagesize())
        REQUIRE(is_resident[at / getpagesize()] & 1);

    Usage opened = usage();
    int mappings_at_open = mappings_made;
    train(model, STEPS);
    REQUIRE(net_save(model, RESULT) == NET_OK && net_save(model, "/") == NET_CANNOT_WRITE);
    REQUIRE(usage_is(opened) && mappings_made == mappings_at_open);
    net_close(model);
    REQUIRE(usage_is(before));
}

static rlim_t set_limit(int resource, rlim_t value) {
    struct rlimit limit;
    getrlimit(resource, &limit);
    rlim_t usual = limit.rlim_cur;
    limit.rlim_cur = value;
    REQUIRE(!setrlimit(resource, &limit));
    return usual;
}

/* Each limit is raised little by little, so that every step of opening is refused in its turn. */
static void scarcity(void) {
    Usage before = usage_at_rest();
    net *model = NULL;
    for (int allowed = 0; allowed < THREADS - 1 + (NET_SWAP_FILE_BYTES > 0); allowed++) {
        threads_allowed = allowed;
        REQUIRE(net_open(&model, WEIGHTS, THREADS) == NET_NO_THREADS && usage_is(before));
    }
    threads_allowed = -1;
    for (long spare = 0; !model; spare++) {
        rlim_t usual = set_limit(RLIMIT_AS, (before.pages + spare) * getpagesize());
        int status = net_open(&model, WEIGHTS, 1);
        set_limit(RLIMIT_AS, usual);
        REQUIRE(model ? spare > 0 : status == NET_NO_MEMORY || status == NET_NO_THREADS);
        REQUIRE(spare > 0 || status == NET_NO_MEMORY);
        net_close(model);
        REQUIRE(usage_is(before));
    }
    model = NULL;
    for (int files = 3; !model; files++) {
        rlim_t usual = set_limit(RLIMIT_NOFILE, files);
        int status = net_open(&model, WEIGHTS, THREADS);
        set_limit(RLIMIT_NOFILE, usual);
        REQUIRE(files > 3 || status == NET_CANNOT_READ);
        REQUIRE(model || usage_is(before));
    }
    finish(model, STEPS);
}

/* A write beyond the limit would end the program with SIGXFSZ. */
static void file_size_limit(void) {
    net *model = open_model(), *other;
    train(model, STEPS);
    rlim_t usual = set_limit(RLIMIT_FSIZE, 1000);
    REQUIRE(net_save(model, WEIGHTS) == NET_DISK_FULL);
    if (NET_SWAP_FILE_BYTES) {
        REQUIRE(net_train(model, inputs, labels, NULL) == NET_DISK_FULL);
        REQUIRE(net_open(&other, WEIGHTS, 1) == NET_DISK_FULL);
    }
    set_limit(RLIMIT_FSIZE, usual);
    undisturbed();
    finish(model, 0);
}

/* The current folder must be on a small file system. */
static void full_disk(void) {
    net *model = open_model(), *other;
    int filler = open("filler", O_WRONLY | O_CREAT, 0666);
    while (write(filler, pixels, sizeof pixels) > 0) continue;
    REQUIRE(errno == ENOSPC && !ftruncate(filler, lseek(filler, 0, SEEK_END) - 8192));
    train(model, STEPS);
    REQUIRE(net_save(model, WEIGHTS) == NET_DISK_FULL && access(".net.safetensors.part", F_OK));
    if (NET_SWAP_FILE_BYTES) REQUIRE(net_open(&other, WEIGHTS, 1) == NET_DISK_FULL);
    REQUIRE(!close(filler) && !unlink("filler"));
    undisturbed();
    finish(model, 0);
}

static pthread_t main_thread;
static volatile sig_atomic_t signals_taken, is_on_other_thread;

static void take_signal(int number) {
    signals_taken += number == SIGALRM;
    is_on_other_thread |= !pthread_equal(pthread_self(), main_thread);
}

static void signals(void) {
    sigset_t before, after;
    sigemptyset(&before);
    sigaddset(&before, SIGUSR1);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    main_thread = pthread_self();
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = take_signal}, NULL); /* no SA_RESTART */
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 100}, {0, 100}}, NULL);
    while (signals_taken < 500) {
        undisturbed();
        pthread_sigmask(SIG_SETMASK, NULL, &after);
        for (int number = 1; number < SIGRTMAX; number++)
            REQUIRE(sigismember(&after, number) == (number == SIGUSR1));
    }
    /* While this thread blocks the signal, one of the model's would get it if it could. */
    net *model = open_model();
    sigaddset(&before, SIGALRM);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    usleep(10000);
    finish(model, STEPS);
    REQUIRE(!is_on_other_thread);
}

static void float_control(void) {
    fenv_t before, after;
    fesetround(FE_UPWARD);
    feclearexcept(FE_ALL_EXCEPT);
#ifdef __GLIBC__
    feenableexcept(FE_ALL_EXCEPT);
#endif
    fegetenv(&before);
    net *model = open_model();
    float usual = pixels[0];
    pixels[0] = 1e30f;
    REQUIRE(net_train(model, inputs, labels, NULL) == NET_DIVERGED);
    pixels[0] = usual;
    finish(model, STEPS);
    fegetenv(&after);
    REQUIRE(!memcmp(&before, &after, sizeof before));
}

static void forks(void) {
    net *model = open_model();
    train(model, 1);
    if (!fork()) {
        if (NET_SWAP_FILE_BYTES) {
            REQUIRE(net_train(model, inputs, labels, NULL) == NET_FORKED);
            REQUIRE(predict(model) == NET_FORKED && net_save(model, RESULT) == NET_FORKED);
            net_close(model);
            undisturbed();
        } else {
            finish(model, STEPS - 1);
        }
        exit(rename(RESULT, "child.safetensors"));
    }
    int status;
    REQUIRE(wait(&status) > 0 && status == 0);
    finish(model, STEPS - 1);
}

/* A daemon closes its standard streams, and may later write to them or replace them. */
static void closed_streams(void) {
    for (int file = 0; file < 3; file++) close(file);
    net *model = open_model();
    for (int file = 0; file < 3; file++) REQUIRE(fcntl(file, F_GETFD) < 0);
    finish(model, STEPS);
}

static void *run_undisturbed(void *unused) {
    undisturbed();
    return unused;
}

static void small_stack(void) {
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    size_t least = PTHREAD_STACK_MIN;
    pthread_attr_setstacksize(&attributes, least > CALLER_STACK_BYTES ? least : CALLER_STACK_BYTES);
    REQUIRE(!pthread_create(&thread, &attributes, run_undisturbed, NULL));
    pthread_join(thread, NULL);
}

/* Saves until it is killed. A "(" is printed before each save, and a ")" after it. */
static void endless_saves(void) {
    for (net *model = open_model();;) {
        train(model, 1);
        REQUIRE(write(1, "(", 1) == 1 && net_save(model, WEIGHTS) == NET_OK);
        REQUIRE(write(1, ")", 1) == 1);
    }
}

int main(int count, char **arguments) {
    REQUIRE(count == 2);
    fill_batch();
#define SCENARIO(name) if (!strcmp(arguments[1], #name)) return name(), 0
    SCENARIO(undisturbed);
    SCENARIO(resources);
    SCENARIO(scarcity);
    SCENARIO(file_size_limit);
    SCENARIO(full_disk);
    SCENARIO(signals);
    SCENARIO(float_control);
    SCENARIO(forks);
    SCENARIO(closed_streams);
    SCENARIO(small_stack);
    SCENARIO(endless_saves);
    return 100;
}
