#include <curl/curl.h>

#include "backends/http/remote_store.h"
#include "core/errors.h"

extern "C" void tpload_mount_remote_stores() {
  using namespace tpload;
  if (const CURLcode code = curl_global_init(CURL_GLOBAL_DEFAULT))
    throw failure("libcurl cannot start: ", curl_easy_strerror(code));
  const auto web = http::make_web_store();
  mount_store("http://", web);
  mount_store("https://", web);
  mount_store("s3://", http::make_s3_store());
  mount_store("hf://", http::make_hub_store());
}
