#include "core/simple_json.h"

#include "core/json_text.h"

namespace tpload {
namespace {

/// With no events, it only checks the text.
class SimpleScanner {
 public:
  SimpleScanner(std::string_view text, JsonEvents* events) : text_(text), events_(events) {}

  bool scan() { return value(0) && next() == '\0' && at_ == text_.size(); }

 private:
  static constexpr int kDeepest = 8;
  static constexpr std::size_t kLongestString = 4096;
  static constexpr std::size_t kMostDigits = 18;
  static constexpr std::size_t kUnknownSize = -1;

  /// Skips white space. The end reads as a zero.
  char next() {
    for (; at_ < text_.size(); ++at_) {
      const char c = text_[at_];
      if (c != ' ' && c != '\n' && c != '\r' && c != '\t') return c;
    }
    return '\0';
  }

  bool take(char wanted) {
    if (next() != wanted) return false;
    ++at_;
    return true;
  }

  bool value(int depth) {
    if (depth == kDeepest || ++values_ > kMostJsonValues / 2) return false;
    if (take('{')) return object(depth + 1);
    if (take('[')) return array(depth + 1);
    if (!take('"')) return number();
    return rest_of_string() && (events_ == nullptr || events_->string(string_));
  }

  bool object(int depth) {
    if (events_ != nullptr) events_->start_object(kUnknownSize);
    for (bool first = true; !take('}'); first = false) {
      if ((!first && !take(',')) || !take('"') || !rest_of_string()) return false;
      if (events_ != nullptr) events_->key(string_);
      if (!take(':') || !value(depth)) return false;
    }
    return events_ == nullptr || events_->end_object();
  }

  bool array(int depth) {
    if (events_ != nullptr) events_->start_array(kUnknownSize);
    for (bool first = true; !take(']'); first = false) {
      if ((!first && !take(',')) || !value(depth)) return false;
    }
    return events_ == nullptr || events_->end_array();
  }

  bool rest_of_string() {
    const std::size_t length = text_.substr(at_, kLongestString).find('"');
    if (length == std::string_view::npos) return false;
    const std::string_view inside = text_.substr(at_, length);
    at_ += length + 1;
    if (events_ != nullptr) {
      string_.assign(inside);
      return true;
    }
    return std::ranges::all_of(inside,
                               [](unsigned char c) { return c >= ' ' && c <= '~' && c != '\\'; });
  }

  bool number() {
    const std::size_t start = at_;
    std::uint64_t whole = 0;
    for (; at_ < text_.size() && text_[at_] >= '0' && text_[at_] <= '9'; ++at_)
      whole = whole * 10 + (text_[at_] - '0');
    const std::size_t digits = at_ - start;
    if (digits == 0 || digits > kMostDigits || (digits > 1 && text_[start] == '0')) return false;
    return events_ == nullptr || events_->number_unsigned(whole);
  }

  std::string_view text_;
  JsonEvents* events_;
  std::size_t at_ = 0;
  int64_t values_ = 0;
  std::string string_;
};

}  // namespace

bool read_simple_json(std::string_view text, JsonEvents& events) {
  if (std::ssize(text) > kLongestJson || !SimpleScanner(text, nullptr).scan()) return false;
  SimpleScanner(text, &events).scan();
  return true;
}

}  // namespace tpload
