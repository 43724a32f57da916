// The FarKV client. Compile and link with `pkg-config --cflags --libs farkv`.
//
// Each pointer that a function is given is null, or points to as much as its length or its type says. Nothing else
// may change that memory until the function returns. A null is refused with FARKV_INVALID_ARGUMENT, unless its
// length is 0 or the function says that it takes one.
//
// This file is generated from libfarkv/src: `cargo test -p libfarkv` rewrites it.

#ifndef FARKV_H
#define FARKV_H

#include <stddef.h>
#include <stdint.h>

// A connection to a node or a cluster. Any number of threads may use it at once.
typedef struct farkv_client farkv_client;

// Keeps some of the caller's memory pinned.
typedef struct farkv_registration farkv_registration;

// Zero or more for an answer, and less for an error. A later release may add errors.
typedef int32_t farkv_status;

// What a call does. Each but `FARKV_PERSIST` is the Rust client's method of the same name.
typedef uint32_t farkv_operation;

// One call on one key, and its answer. Start from zeros, and set what the operation uses.
typedef struct farkv_call {
  // In.
  farkv_operation operation;
  // Out.
  farkv_status status;
  // In.
  const void *key;
  // In.
  size_t key_len;
  // In: what a write stores.
  const void *value;
  // In.
  size_t value_len;
  // In: where a read goes. For `FARKV_GET` it is out.
  void *buffer;
  // In.
  size_t buffer_len;
  // Out: how many bytes were read, or how many the value has.
  size_t length;
  // In: the condition. Out: the version that was found or stored, or 0.
  uint64_t version;
  // The time to live, or 0 for none.
  uint64_t ttl_ms;
  // For an increment, and for a range.
  int64_t number;
  // Must be zeros. A later release may give them a meaning.
  uint64_t reserved[3];
} farkv_call;

// Sets `buffer` to a copy of the value, which the caller gives to `farkv_free`.
#define FARKV_GET 1

// Reads the value into `buffer`.
#define FARKV_GET_INTO 2

// Reads the value's bytes from offset `number` on, as many as `buffer` holds.
#define FARKV_GET_RANGE_INTO 3

// Reads no value.
#define FARKV_CONTAINS 4

// Likewise, and a store that evicts keeps the key for a while.
#define FARKV_TOUCH 5

// Sets `length` and `ttl_ms`.
#define FARKV_METADATA 6

// Stores `value`.
#define FARKV_PUT 7

// Stores `value` if the key is absent.
#define FARKV_PUT_IF_ABSENT 8

// Likewise, and touches a key that is present.
#define FARKV_PUT_OR_TOUCH 9

// Stores `value` if the key has `version`.
#define FARKV_COMPARE_AND_SWAP 10

// Deletes the key.
#define FARKV_DELETE 11

// Deletes the key if it has `version`.
#define FARKV_DELETE_VERSION 12

// Adds `number` to a decimal value, and sets `number` to the sum.
#define FARKV_INCREMENT 13

// Likewise, and gives `ttl_ms` only to a key that has no expiry.
#define FARKV_INCREMENT_WITHIN 14

// Makes the key expire after `ttl_ms`. With 0 it expires at once.
#define FARKV_EXPIRE 15

// Takes the key's expiry away.
#define FARKV_PERSIST 16

// It was done, or the key was found.
#define FARKV_OK 0

// The key is absent.
#define FARKV_MISSING 1

// The write's condition did not hold, and nothing changed.
#define FARKV_REJECTED 2

// The store could not be reached in time. It is safe to try again.
#define FARKV_NOT_APPLIED -1

// The write may have been applied. Read the key to find out.
#define FARKV_MAYBE_APPLIED -2

// A node that the call needs is known to be down.
#define FARKV_UNAVAILABLE -3

// The store has no room, and does not evict.
#define FARKV_FULL -4

// The key has no bytes.
#define FARKV_EMPTY_KEY -5

// The key has over 4,096 bytes.
#define FARKV_KEY_TOO_LARGE -6

// The value is over the store's limit.
#define FARKV_VALUE_TOO_LARGE -7

// The value is longer than the buffer, and its length has been returned.
#define FARKV_BUFFER_TOO_SMALL -8

// What is stored fails its checksum. A put or a delete replaces it.
#define FARKV_CORRUPT -9

// A token or a certificate was refused, or the token only allows reading.
#define FARKV_DENIED -10

// A setting cannot be used.
#define FARKV_SETTING -11

// The peer speaks no version of the protocol that this library does.
#define FARKV_INCOMPATIBLE -12

// An increment found a value that is no decimal integer.
#define FARKV_NOT_A_NUMBER -13

// An increment would leave the range of `int64_t`.
#define FARKV_OVERFLOW -14

// The client was made before this process forked. Connect again.
#define FARKV_INHERITED -15

// A pointer is null, an operation is unknown, or buffers overlap. Nothing was done.
#define FARKV_INVALID_ARGUMENT -16

// The library has a fault, or the process is out of memory. A write may have been applied.
#define FARKV_INTERNAL -17

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The message of the last error on this thread. It is valid until the next error on this thread.
const char *farkv_last_error(void);

// The library's release, such as "1.2.3".
const char *farkv_version(void);

// Connects to HOST:PORT, the path of a node's socket, or etcd://HOST:PORT/NAME. With a null address it takes
// $FARKV_SERVER, or else 127.0.0.1:7420. `settings` is null, or strings such as "timeout=2s" and then a null.
farkv_status farkv_connect(const char *address,
                           const char *const *settings,
                           struct farkv_client **client);

// Gives the client's memory back to its store, and frees it. No call on it may be under way. It takes a null.
void farkv_close(struct farkv_client *client);

// "rdma", "shm" or "tcp", or "" for a null.
const char *farkv_transport(const struct farkv_client *client);

// Carries out many calls in about the round trips of one, and sets the status of each. Returns the first that is
// an error, or else `FARKV_OK`. It is not atomic, but calls on one key take effect in order.
//
// A buffer that is read into must not overlap any other memory of the batch.
farkv_status farkv_batch(const struct farkv_client *client,
                         struct farkv_call *calls,
                         size_t count);

// Frees a value that a get has returned. It takes a null.
void farkv_free(void *value);

// Carries out one call, and returns its status.
farkv_status farkv_run(const struct farkv_client *client, struct farkv_call *call);

// Sets `*value` to a copy of a key's value, or to null. A zero byte follows it, and `farkv_free` frees it.
// `length` may be null.
farkv_status farkv_get(const struct farkv_client *client,
                       const void *key,
                       size_t key_len,
                       void **value,
                       size_t *length);

// Reads a key's value into a buffer. `length` may be null.
farkv_status farkv_get_into(const struct farkv_client *client,
                            const void *key,
                            size_t key_len,
                            void *buffer,
                            size_t buffer_len,
                            size_t *length);

// Stores a value, with a time to live unless `ttl_ms` is 0.
farkv_status farkv_put(const struct farkv_client *client,
                       const void *key,
                       size_t key_len,
                       const void *value,
                       size_t value_len,
                       uint64_t ttl_ms);

// Deletes a key.
farkv_status farkv_delete(const struct farkv_client *client, const void *key, size_t key_len);

// Calls `visit` for each key with a prefix in one page of the index, and sets `*cursor` to the next page's. Start
// with 0, and go on until it is 0 again. Each key that is present throughout comes at least once.
//
// `visit` may make calls on the client. It must not throw or jump out. Unless `unreadable` is null, it is set to
// the number of the page's records whose keys are too damaged to read.
farkv_status farkv_scan_page(const struct farkv_client *client,
                             const void *prefix,
                             size_t prefix_len,
                             uint64_t *cursor,
                             void (*visit)(void *context, const void *key, size_t key_len),
                             void *context,
                             uint64_t *unreadable);

// Pins some memory for the card. On rdma, a value of 4 KiB or more is then read into any part of it, and put
// from any, with no copy. The memory must stay until `farkv_unregister`.
farkv_status farkv_register(const struct farkv_client *client,
                            void *memory,
                            size_t length,
                            struct farkv_registration **registration);

// Unpins that memory, before or after its client is closed. It takes a null.
void farkv_unregister(struct farkv_registration *registration);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* FARKV_H */
