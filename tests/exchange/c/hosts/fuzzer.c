/* Gives net_open mutations of valid weight files, and uses each model that it accepts.

       fuzzer SEED EXECUTIONS SECONDS FILE...

   It ends once it has reached both numbers, and prints how often each status came, as JSON. After
   a crash or a hang, the input is in mutant.safetensors. Link it with --wrap=mmap,--wrap=munmap. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "batch.h"

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
enum { MAX_FILES = 8, MAX_BYTES = 1 << 23, LENGTH_BYTES = 8, DIGITS = 20, HANG_SECONDS = 60 };
static const char MUTANT[] = "mutant.safetensors", CHECKSUM_KEY[] = "\"adler32\":\"";

static const char *const TOKENS[] = {
    "{", "}", "[", "]", ":", ",", "\"", "\\", "\\\"", "\\u0000", " ", "\n", "{}", "[]", "\"\"", "-",
    "null", "1e9", "\"__metadata__\":{", "\"dtype\":\"F16\",", "\"shape\":[],",
    "\"shape\":[1,1,1,1,1,1,1,1,1],", "\"data_offsets\":[0,0],", "\"adler32\":\"\",",
    "\"nntcli_format\":\"1\",", "\"preparation\":\"{}\",", "\"packed\":\"{}\",",
    "\"optimizer:x\":{\"data_offsets\":[0,4]},",
};
static const uint64_t NUMBERS[] = {
    0, 1, 4, 5, 6, 4096, 0x7F7FFFFF, 0x7F800000, 0x7FC00000, INT32_MAX, 1ULL << 31, UINT32_MAX,
    1ULL << 32, 1ULL << 59, (1ULL << 59) + 9, INT64_MAX, 1ULL << 63, UINT64_MAX - 7, UINT64_MAX,
};

typedef struct {
    size_t size, header_end;
    unsigned char bytes[MAX_BYTES];
} File;
static File originals[MAX_FILES], mutant;
static size_t original_count, page, mappings;
static uint64_t state;

/* A number below the limit, by SplitMix64. */
static size_t below(size_t limit) {
    uint64_t bits = state += 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return limit ? (bits ^ bits >> 31) % limit : 0;
}

/* Each mapping lies between two pages that fault, and touches one of them to the byte. */
void *__real_mmap(void *, size_t, int, int, int, off_t);
int __real_munmap(void *, size_t);

static size_t whole_pages(size_t size) { return (size + page - 1) / page * page; }

void *__wrap_mmap(void *hint, size_t size, int access, int flags, int file, off_t offset) {
    char *block = __real_mmap(hint, whole_pages(size) + 2 * page, PROT_NONE, flags, file, offset);
    REQUIRE(block != MAP_FAILED && !mprotect(block + page, whole_pages(size), access));
    mappings++;
    return block + page + (below(4) ? whole_pages(size) - size : 0);
}

int __wrap_munmap(void *address, size_t size) {
    mappings--;
    char *block = (char *)address - (uintptr_t)address % page - page;
    return __real_munmap(block, whole_pages(size) + 2 * page);
}

/* Puts `added` bytes in place of up to `removed` bytes of the header. */
static void replace(size_t at, size_t removed, const void *bytes, size_t added) {
    if (removed > mutant.header_end - at) removed = mutant.header_end - at;
    memmove(mutant.bytes + at + added, mutant.bytes + at + removed, mutant.size - at - removed);
    memcpy(mutant.bytes + at, bytes, added);
    mutant.size += added - removed;
    mutant.header_end += added - removed;
}

static size_t place_in_header(const File *file) {
    return LENGTH_BYTES + below(file->header_end - LENGTH_BYTES);
}

/* The next place that has one of those characters, or the header's end. */
static size_t find(const File *file, size_t at, const char *characters) {
    while (at < file->header_end && !strchr(characters, file->bytes[at])) at++;
    return at;
}

static void replace_number(size_t from) {
    size_t start = find(&mutant, from, "0123456789"), end = find(&mutant, start, "\",]");
    char digits[32];
    unsigned long long number = below(2) ? NUMBERS[below(COUNT(NUMBERS))] : below(mutant.size);
    replace(start, end - start, digits, sprintf(digits, "%llu", number));
}

/* Copies a few members of any original, so that keys come twice or in the wrong object. */
static void copy_members(size_t at) {
    const File *other = originals + below(original_count);
    size_t start = find(other, place_in_header(other), ","), end = start;
    for (size_t n = 1 + below(8); n && end < other->header_end; n--)
        end = find(other, end + 1, ",");
    replace(find(&mutant, at, ",}"), 0, other->bytes + start, end - start);
}

static void mutate_header(void) {
    size_t at = place_in_header(&mutant);
    const char *token = TOKENS[below(COUNT(TOKENS))];
    unsigned char byte = below(2) ? below(256) : mutant.bytes[at] ^ 1u << below(8);
    switch (below(9)) {
    case 0: replace(at, 1, &byte, 1); break;
    case 1: replace(at, below(100), "", 0); break;
    case 2: replace(at, below(3), token, strlen(token)); break;
    case 3: replace(find(&mutant, at, "\""), 0, token, strlen(token)); break;
    case 4: replace(at, MAX_BYTES, token, below(2) * strlen(token)); break; /* a sudden end */
    case 5: copy_members(at); break;
    case 6:
        at = find(&mutant, at, ",");
        replace(at, find(&mutant, at + 1, ",") - at, "", 0);
        break;
    default: replace_number(at);
    }
}

static void mutate_file(void) {
    uint64_t number = below(2) ? NUMBERS[below(COUNT(NUMBERS))] : below(mutant.size + 16);
    switch (below(4)) {
    case 0: memcpy(mutant.bytes, &number, LENGTH_BYTES); break;
    case 1: mutant.size = below(mutant.size); break;
    case 2: mutant.size -= below(16) % mutant.size; break;
    default: memcpy(mutant.bytes + below(mutant.size) / 4 * 4, &number, 4);
    }
}

static void repair_checksum(void) {
    unsigned char *key = memmem(mutant.bytes, mutant.size, CHECKSUM_KEY, strlen(CHECKSUM_KEY));
    if (!key) return;
    size_t digits = key - mutant.bytes + strlen(CHECKSUM_KEY);
    uint64_t total = 1, total_of_totals = 0;
    for (size_t at = 0; at < mutant.size; at++)
        if (at < digits || at >= digits + DIGITS) total_of_totals += total += mutant.bytes[at];
    char text[DIGITS + 1];
    sprintf(text, "%020u", (unsigned)(total_of_totals % 65521 << 16 | total % 65521));
    memcpy(mutant.bytes + digits, text, DIGITS);
}

static void write_mutant(int file) {
    const File *original = originals + below(original_count);
    memcpy(&mutant, original, sizeof(File) - MAX_BYTES + original->size);
    size_t changes = below(4) ? below(3) : below(12);
    for (size_t change = 0; change < changes; change++) mutate_header();
    uint64_t length = mutant.header_end - LENGTH_BYTES;
    memcpy(mutant.bytes, &length, LENGTH_BYTES);
    if (!changes || !below(8)) mutate_file();
    if (below(8)) repair_checksum();
    REQUIRE(pwrite(file, mutant.bytes, mutant.size, 0) == (ssize_t)mutant.size);
    REQUIRE(!ftruncate(file, mutant.size));
}

static int try_mutant(void) {
    net *model;
    alarm(HANG_SECONDS);
    int status = net_open(&model, MUTANT, 1);
    REQUIRE((status == NET_OK) == (model != NULL));
    if (model) {
        int trained = net_train(model, inputs, labels, NULL);
        REQUIRE(trained == NET_OK || trained == NET_DIVERGED);
        REQUIRE(predict(model) == NET_OK);
        net_close(model);
    }
    REQUIRE(mappings == 0);
    return status;
}

static void read_original(const char *path) {
    File *original = originals + original_count++;
    FILE *file = fopen(path, "rb");
    REQUIRE(file && original_count <= MAX_FILES);
    original->size = fread(original->bytes, 1, MAX_BYTES / 2, file);
    REQUIRE(feof(file) && !fclose(file));
    memcpy(&original->header_end, original->bytes, LENGTH_BYTES);
    original->header_end += LENGTH_BYTES;
}

int main(int count, char **arguments) {
    long counts[64] = {0}, executions = atol(arguments[2]);
    time_t start = time(NULL), seconds = atol(arguments[3]);
    state = atol(arguments[1]);
    page = sysconf(_SC_PAGESIZE);
    for (int i = 4; i < count; i++) read_original(arguments[i]);
    fill_batch();
    int file = open(MUTANT, O_RDWR | O_CREAT, 0666);
    for (long done = 0; done < executions || (seconds && time(NULL) - start <= seconds); done++) {
        write_mutant(file);
        counts[try_mutant()]++;
    }
    for (size_t status = 0; status < COUNT(counts); status++)
        printf("%c%ld", status ? ',' : '[', counts[status]);
    puts("]");
    return 0;
}
