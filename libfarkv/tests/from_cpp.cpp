// The header is valid C++, and its functions have C linkage.

#include <farkv.h>

#include <memory>
#include <string>

int main() {
    farkv_client *raw = nullptr;
    const char *settings[] = {"timeout=2m", nullptr};
    if (farkv_connect(nullptr, settings, &raw) != FARKV_OK) return 1;
    std::unique_ptr<farkv_client, decltype(&farkv_close)> client(raw, farkv_close);
    std::string key = "greeting", value(5, ' ');
    farkv_status status = farkv_get_into(client.get(), key.data(), key.size(), value.data(), value.size(), nullptr);
    return status != FARKV_OK || value != "hello";
}
