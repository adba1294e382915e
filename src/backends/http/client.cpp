#include "backends/http/client.h"

#include <curl/curl.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <semaphore>

#include "backends/http/url.h"
#include "core/arithmetic.h"
#include "core/clock.h"
#include "core/environment.h"
#include "core/errors.h"
#include "core/worker_pool.h"

namespace tpload::http {
namespace {

std::atomic<int64_t> received_in_all = 0;

/// Handles, each of which keeps its connections open.
struct Handles {
  /// Each takes three descriptors or so.
  std::counting_semaphore<> free{64};
  std::mutex mutex;
  std::vector<CURL*> idle;
  pid_t process = getpid();
};

/// A forked child must not speak on its parent's connections, nor close them.
Handles& handles() {
  static std::atomic<Handles*> current = new Handles;
  Handles* known = current;
  if (known->process != getpid()) current.compare_exchange_strong(known, new Handles);
  return *current;
}

class BorrowedHandle {
 public:
  BorrowedHandle() : from_(handles()) {
    from_.free.acquire();
    const std::lock_guard lock(from_.mutex);
    if (from_.idle.empty()) from_.idle.push_back(curl_easy_init());
    curl_ = from_.idle.back();
    from_.idle.pop_back();
  }
  BorrowedHandle(const BorrowedHandle&) = delete;
  BorrowedHandle& operator=(const BorrowedHandle&) = delete;

  ~BorrowedHandle() {
    curl_easy_reset(curl_);
    const std::lock_guard lock(from_.mutex);
    from_.idle.push_back(curl_);
    from_.free.release();
  }

  CURL* get() const { return curl_; }

 private:
  Handles& from_;
  CURL* curl_ = nullptr;
};

std::string site_ca_file() {
  for (const char* variable : {"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}) {
    if (auto file = environment(variable)) return *file;
  }
  return "";
}

/// One request to one URL, and its reply.
class Exchange {
 public:
  Exchange(const Request& request, const std::string& url, bool shows_identity)
      : request_(request),
        patience_(request.is_nearby ? 1 : number_setting("TPLOAD_HTTP_STALL_SECONDS", 10)) {
    reply_.url = url;
    set_up_connection();
    set_up_callbacks();
    for (const std::string& header : request.headers) add_header(header);
    if (shows_identity) show_identity();
    set(CURLOPT_HTTPHEADER, headers_.get());
    if (request.method == "GET") return;
    set(CURLOPT_CUSTOMREQUEST, request.method.c_str());
    set(CURLOPT_POSTFIELDS, request.body.c_str());
  }

  Reply run() {
    const CURLcode code = curl_easy_perform(handle_.get());
    if (thrown_) std::rethrow_exception(thrown_);
    if (WorkerPool::is_task_cancelled()) throw failure("was cancelled");
    curl_easy_getinfo(handle_.get(), CURLINFO_RESPONSE_CODE, &reply_.status);
    curl_off_t retry_after = 0;
    curl_easy_getinfo(handle_.get(), CURLINFO_RETRY_AFTER, &retry_after);
    reply_.retry_after_seconds = retry_after;
    if (code != CURLE_OK && !reply_.overflowed) note_fault(code);
    if (reply_.succeeded()) choose_place();
    return std::move(reply_);
  }

  /// Empty unless the reply was a redirect.
  std::string next_url() const {
    const char* url = nullptr;
    curl_easy_getinfo(handle_.get(), CURLINFO_REDIRECT_URL, &url);
    return url != nullptr ? url : "";
  }

 private:
  template <class Value>
  void set(CURLoption option, Value value) {
    if (const CURLcode code = curl_easy_setopt(handle_.get(), option, value))
      throw failure("libcurl: ", curl_easy_strerror(code), "; install a newer one");
  }

  void add_header(const std::string& header) {
    headers_.reset(curl_slist_append(headers_.release(), header.c_str()));
  }

  void set_up_connection() {
    set(CURLOPT_URL, reply_.url.c_str());
    set(CURLOPT_PATH_AS_IS, 1L);
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_USERAGENT, "tpload/" TPLOAD_VERSION);
    set(CURLOPT_HTTP_VERSION, static_cast<long>(CURL_HTTP_VERSION_1_1));
    set(CURLOPT_BUFFERSIZE, 256 * kKiB);
    set(CURLOPT_CONNECTTIMEOUT_MS, static_cast<long>(patience_ * 1000));
    add_header("Accept-Encoding: identity");
    if (request_.is_nearby) set(CURLOPT_NOPROXY, "*");
    const std::string ca_file = request_.ca_file.empty() ? site_ca_file() : request_.ca_file;
    if (!ca_file.empty()) set(CURLOPT_CAINFO, ca_file.c_str());
    if (const auto folder = environment("SSL_CERT_DIR")) set(CURLOPT_CAPATH, folder->c_str());
  }

  void show_identity() {
    const Identity& identity = request_.identity;
    for (const std::string& header : identity.headers) add_header(header);
    if (identity.user.empty() && identity.password.empty()) return;
    set(CURLOPT_USERNAME, identity.user.c_str());
    set(CURLOPT_PASSWORD, identity.password.c_str());
    if (identity.signing_scope.empty()) return;
    // Earlier ones leave AWS's own headers out of the signature.
    if (const auto* curl = curl_version_info(CURLVERSION_NOW); curl->version_num < 0x075600) {
      throw failure("libcurl ", curl->version, " cannot sign for AWS; install 7.86 or later, as ",
                    "conda-forge has it");
    }
    set(CURLOPT_AWS_SIGV4, ("aws:amz:" + identity.signing_scope).c_str());
  }

  template <bool (Exchange::*Take)(std::string_view)>
  static std::size_t on_bytes(char* data, std::size_t /*one*/, std::size_t bytes, void* pointer) {
    auto& self = *static_cast<Exchange*>(pointer);
    self.heard_at_ = now();
    received_in_all += static_cast<int64_t>(bytes);
    try {
      return (self.*Take)({data, bytes}) ? bytes : 0;
    } catch (...) {
      self.thrown_ = std::current_exception();
      return 0;
    }
  }

  /// libcurl calls it once a second at least.
  static int on_tick(void* pointer, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    const auto& self = *static_cast<const Exchange*>(pointer);
    return WorkerPool::is_task_cancelled() || now() - self.heard_at_ > self.patience_ ? 1 : 0;
  }

  void set_up_callbacks() {
    set(CURLOPT_HEADERFUNCTION, &on_bytes<&Exchange::take_header>);
    set(CURLOPT_WRITEFUNCTION, &on_bytes<&Exchange::take_body>);
    set(CURLOPT_XFERINFOFUNCTION, &on_tick);
    for (const CURLoption data : {CURLOPT_HEADERDATA, CURLOPT_WRITEDATA, CURLOPT_XFERINFODATA})
      set(data, this);
    set(CURLOPT_NOPROGRESS, 0L);
    set(CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    set(CURLOPT_ERRORBUFFER, error_text_.data());
  }

  bool take_header(std::string_view line) {
    reply_.take_header(line);
    return true;
  }

  void choose_place() {
    curl_easy_getinfo(handle_.get(), CURLINFO_RESPONSE_CODE, &reply_.status);
    if (!place_ && request_.place_body && reply_.succeeded()) place_ = request_.place_body(reply_);
  }

  bool take_body(std::string_view bytes) {
    constexpr std::size_t kLongestText = 64 * kMiB;
    if (!place_) choose_place();
    const std::size_t room =
        place_ ? place_->size() - reply_.placed : kLongestText - reply_.text.size();
    reply_.overflowed = bytes.size() > room;
    bytes = bytes.substr(0, room);
    if (place_) {
      std::ranges::copy(std::as_bytes(std::span(bytes)), place_->begin() + reply_.placed);
      reply_.placed += std::ssize(bytes);
    } else {
      reply_.text += bytes;
    }
    return !reply_.overflowed;
  }

  void note_fault(CURLcode code) {
    const std::string cause =
        printable(error_text_.front() != '\0' ? error_text_.data() : curl_easy_strerror(code));
    const bool distrusts =
        code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE;
    reply_.fault_is_final = distrusts;
    if (distrusts) {
      reply_.fault = cause + "; check the host's name, or name the site's CA in " +
                     (request_.ca_file.empty() ? "SSL_CERT_FILE" : "AWS_CA_BUNDLE");
    } else if (code == CURLE_ABORTED_BY_CALLBACK) {
      reply_.fault = cat("the server sent nothing for ", patience_, " s");
    } else {
      reply_.fault = cause;
    }
  }

  const Request& request_;
  double patience_;
  std::array<char, CURL_ERROR_SIZE> error_text_{};
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers_{nullptr,
                                                                       curl_slist_free_all};
  BorrowedHandle handle_;
  double heard_at_ = now();
  Reply reply_;
  std::optional<std::span<std::byte>> place_;
  std::exception_ptr thrown_;
};

}  // namespace

Reply send_once(const Request& request) {
  constexpr int kMostRedirects = 10;
  const std::string home = split_url(request.url).origin;
  std::string url = request.shortcut.empty() ? request.url : request.shortcut;
  for (int redirects = 0; redirects <= kMostRedirects; ++redirects) {
    const std::string origin = split_url(url).origin;
    if (!origin.starts_with("https:") &&
        !(origin.starts_with("http:") && home.starts_with("http:"))) {
      throw failure("leads to ", printable(origin), ", which is not encrypted; name that ",
                    "address itself if you trust it");
    }
    Exchange exchange(request, url, origin == home);
    Reply reply = exchange.run();
    url = exchange.next_url();
    // A signature holds for one URL, so S3's own client must mend the request.
    if (url.empty() || !reply.header("x-amz-bucket-region").empty()) return reply;
  }
  throw failure("the server redirects more than ", kMostRedirects, " times; check the address");
}

int64_t bytes_received() { return received_in_all; }

double number_setting(const char* variable, double otherwise) {
  const auto text = environment(variable);
  const double number = text ? parse_number(*text).value_or(0) : otherwise;
  if (number > 0 && number < 1e6) return number;
  throw refusal(variable, " is ", in_quotes(text.value_or("")), "; set it to a positive number");
}

}  // namespace tpload::http
