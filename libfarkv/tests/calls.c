// Every function of libfarkv, on an empty node of 32 MiB at $FARKV_SERVER. The argument names the transport.

#include <farkv.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                                    \
    do {                                                                                                    \
        if (!(condition)) {                                                                                 \
            fprintf(stderr, "line %d: %s; the last error: %s\n", __LINE__, #condition, farkv_last_error()); \
            exit(1);                                                                                        \
        }                                                                                                   \
    } while (0)
#define TEXT(literal) literal, sizeof literal - 1
#define ON(name, literal) .operation = FARKV_##name, .key = literal, .key_len = sizeof literal - 1
#define OF(literal) .value = literal, .value_len = sizeof literal - 1

// Released programs have these compiled in.
_Static_assert(sizeof(farkv_call) == 112 && offsetof(farkv_call, version) == 64, "the layout of a call");
_Static_assert(FARKV_MISSING == 1 && FARKV_MAYBE_APPLIED == -2 && FARKV_FULL == -4 && FARKV_INTERNAL == -17, "statuses");
_Static_assert(FARKV_GET == 1 && FARKV_PUT == 7 && FARKV_PERSIST == 16, "operations");

enum { MIB = 1 << 20, THREADS = 4, INCREMENTS = 50 };

static farkv_client *client;

static void single_calls(void) {
    void *value;
    size_t length;
    char small[4];
    CHECK(farkv_get(client, TEXT("key"), &value, &length) == FARKV_MISSING && !value && !length);
    CHECK(farkv_put(client, TEXT("key"), TEXT("a\0value"), 0) == FARKV_OK);
    CHECK(farkv_get(client, TEXT("key"), &value, &length) == FARKV_OK && length == 7 && !memcmp(value, "a\0value", 8));
    farkv_free(value);
    CHECK(farkv_get_into(client, TEXT("key"), small, sizeof small, &length) == FARKV_BUFFER_TOO_SMALL && length == 7);
    CHECK(farkv_put(client, TEXT("key"), NULL, 0, 0) == FARKV_OK);
    CHECK(farkv_get_into(client, TEXT("key"), NULL, 0, NULL) == FARKV_OK);
    CHECK(farkv_delete(client, TEXT("key")) == FARKV_OK && farkv_delete(client, TEXT("key")) == FARKV_MISSING);
}

static void every_operation(void) {
    char part[3];
    farkv_call first = {ON(PUT_IF_ABSENT, "a"), OF("one"), .ttl_ms = 3600000};
    CHECK(farkv_run(client, &first) == FARKV_OK && first.version);
    farkv_call calls[] = {
        {ON(PUT_OR_TOUCH, "a"), OF("two")},
        {ON(METADATA, "a")},
        {ON(COMPARE_AND_SWAP, "a"), OF("three"), .version = first.version},
        {ON(DELETE_VERSION, "a"), .version = first.version},
        {ON(GET_RANGE_INTO, "a"), .buffer = part, .buffer_len = sizeof part, .number = 3},
        {ON(INCREMENT, "a"), .number = 1},
        {ON(INCREMENT_WITHIN, "n"), .number = -5, .ttl_ms = 3600000},
        {ON(METADATA, "n")},
        {ON(PERSIST, "n")},
        {ON(METADATA, "n")},
        {ON(TOUCH, "n")},
        {ON(CONTAINS, "none")},
        {ON(PUT, "")},
    };
    const farkv_status expected[] = {FARKV_REJECTED, 0, 0, FARKV_REJECTED, 0, FARKV_NOT_A_NUMBER, 0, 0, 0, 0, 0,
                                     FARKV_MISSING,  FARKV_EMPTY_KEY};
    CHECK(farkv_batch(client, calls, 13) == FARKV_NOT_A_NUMBER && strstr(farkv_last_error(), "decimal"));
    for (int index = 0; index < 13; index++) CHECK(calls[index].status == expected[index]);
    CHECK(calls[0].version == first.version && calls[3].version == calls[2].version);
    CHECK(calls[1].length == 3 && calls[1].ttl_ms > 3000000 && calls[1].ttl_ms <= 3600000);
    CHECK(calls[4].length == 2 && !memcmp(part, "ee", 2));
    CHECK(calls[6].number == -5 && calls[7].ttl_ms > 0 && calls[9].ttl_ms == 0);

    farkv_call brief[] = {
        {ON(PUT, "brief")}, {ON(EXPIRE, "brief"), .ttl_ms = 3600000}, {ON(METADATA, "brief")}, {ON(EXPIRE, "brief")},
    };
    CHECK(farkv_batch(client, brief, 4) == FARKV_OK && brief[2].ttl_ms > 0);
    CHECK(farkv_delete(client, TEXT("brief")) == FARKV_MISSING);
}

static void registered_memory(void) {
    char *memory = calloc(2, MIB);
    farkv_registration *registration;
    size_t length;
    CHECK(farkv_register(client, memory, 2 * MIB, &registration) == FARKV_OK);
    for (int at = 0; at < MIB; at++) memory[at] = (char)(at / 251);
    CHECK(farkv_put(client, TEXT("large"), memory, MIB, 0) == FARKV_OK);
    CHECK(farkv_get_into(client, TEXT("large"), memory + MIB, MIB, &length) == FARKV_OK);
    CHECK(length == MIB && !memcmp(memory, memory + MIB, MIB));
    farkv_unregister(registration);
    free(memory);
}

static void bad_arguments(void) {
    char memory[8] = "key";
    farkv_call overlapping[] = {
        {ON(PUT, "never"), .value = memory, .value_len = 4},
        {ON(GET_INTO, "a"), .buffer = memory + 3, .buffer_len = 5},
    };
    CHECK(farkv_batch(client, overlapping, 2) == FARKV_INVALID_ARGUMENT && strstr(farkv_last_error(), "overlaps"));
    CHECK(overlapping[0].status == FARKV_INVALID_ARGUMENT && farkv_delete(client, TEXT("never")) == FARKV_MISSING);
    farkv_call unknown = {.operation = 99, .key = "a", .key_len = 1};
    CHECK(farkv_run(client, &unknown) == FARKV_INVALID_ARGUMENT && farkv_run(client, NULL) == FARKV_INVALID_ARGUMENT);
    farkv_call later = {ON(CONTAINS, "a"), .reserved = {0, 0, 1}};
    CHECK(farkv_run(client, &later) == FARKV_INVALID_ARGUMENT && strstr(farkv_last_error(), "reserved"));
    CHECK(farkv_put(NULL, TEXT("a"), TEXT(""), 0) == FARKV_INVALID_ARGUMENT);
    CHECK(farkv_put(client, NULL, 1, TEXT(""), 0) == FARKV_INVALID_ARGUMENT);
    CHECK(farkv_put(client, TEXT("a"), memory, (size_t)-1, 0) == FARKV_INVALID_ARGUMENT);
    CHECK(farkv_get(client, TEXT("a"), NULL, NULL) == FARKV_INVALID_ARGUMENT);
    CHECK(farkv_batch(client, NULL, 0) == FARKV_OK);

    const char *settings[][3] = {
        {"timeout=soon", NULL, "soon"}, {"colour=red", NULL, "colour"}, {"tcp", NULL, "NAME="}, {"server=x", NULL, "address"},
    };
    for (int index = 0; index < 4; index++) {
        farkv_client *none = client;
        CHECK(farkv_connect(NULL, settings[index], &none) == FARKV_SETTING && !none);
        CHECK(strstr(farkv_last_error(), settings[index][2]));
    }
    farkv_close(NULL);
    farkv_unregister(NULL);
    farkv_free(NULL);
}

static void *count(void *unused) {
    for (int turn = 0; turn < INCREMENTS; turn++) {
        farkv_call call = {ON(INCREMENT, "shared"), .number = 1};
        CHECK(farkv_run(client, &call) == FARKV_OK);
    }
    return unused;
}

static void threads(void) {
    pthread_t all[THREADS];
    for (int index = 0; index < THREADS; index++) CHECK(!pthread_create(&all[index], NULL, count, NULL));
    for (int index = 0; index < THREADS; index++) CHECK(!pthread_join(all[index], NULL));
    farkv_call call = {ON(INCREMENT, "shared")};
    CHECK(farkv_run(client, &call) == FARKV_OK && call.number == THREADS * INCREMENTS);
}

static void delete_key(void *deleted, const void *key, size_t key_len) {
    *(int *)deleted += farkv_delete(client, key, key_len) == FARKV_OK;
}

static void scan(void) {
    uint64_t cursor = 0, unreadable = 1;
    int deleted = 0;
    do {
        CHECK(farkv_scan_page(client, NULL, 0, &cursor, delete_key, &deleted, &unreadable) == FARKV_OK && !unreadable);
    } while (cursor);
    CHECK(deleted == 4);
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    char transport[32];
    snprintf(transport, sizeof transport, "transport=%s", arguments[1]);
    const char *settings[] = {transport, "timeout=2m", "cache_bytes=1MiB", "lanes=2", NULL};
    CHECK(farkv_connect(NULL, settings, &client) == FARKV_OK && !strcmp(farkv_transport(client), arguments[1]));
    single_calls();
    every_operation();
    registered_memory();
    bad_arguments();
    threads();
    scan();
    farkv_close(client);
    printf("libfarkv %s passed over %s\n", farkv_version(), arguments[1]);
}
