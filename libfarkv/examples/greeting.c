// Stores a value, reads it back, and counts its own runs. It uses the node at $FARKV_SERVER, or 127.0.0.1:7420.
//
//   cc greeting.c $(pkg-config --cflags --libs farkv) -o greeting

#include <farkv.h>
#include <inttypes.h>
#include <stdio.h>

int main(void) {
    const char *settings[] = {"timeout=30s", NULL};
    farkv_client *client;
    if (farkv_connect(NULL, settings, &client) < 0) {
        fprintf(stderr, "%s\n", farkv_last_error());
        return 1;
    }

    char text[16];
    farkv_call calls[] = {
        {.operation = FARKV_PUT, .key = "greeting", .key_len = 8, .value = "hello", .value_len = 5},
        {.operation = FARKV_GET_INTO, .key = "greeting", .key_len = 8, .buffer = text, .buffer_len = sizeof text},
        {.operation = FARKV_INCREMENT, .key = "runs", .key_len = 4, .number = 1},
    };
    farkv_status status = farkv_batch(client, calls, 3);
    if (status < 0) {
        fprintf(stderr, "%s\n", farkv_last_error());
    } else {
        printf("%.*s, run %" PRId64 "\n", (int)calls[1].length, text, calls[2].number);
    }
    farkv_close(client);
    return status < 0;
}
