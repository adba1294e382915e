#include "core/json_text.h"

#include <iconv.h>

#include <algorithm>
#include <iomanip>

#include "core/byte_size.h"
#include "core/errors.h"
#include "core/utf8.h"

namespace tpload {
namespace {

constexpr int kDeepestJson = 64;
constexpr int64_t kLongestJsonToken = 16 * kMiB;

Error oversized_json(const std::string& what) {
  return failure("its JSON is over tpload's limit of ", what, "; is it the right file?");
}

/// Where the string that opens at `quote` closes; the size of the text if it never does.
std::size_t closing_quote(std::string_view text, std::size_t quote) {
  for (auto at = text.find('"', quote + 1); at != std::string_view::npos;
       at = text.find('"', at + 1)) {
    const std::size_t backslashes = at - 1 - text.find_last_not_of('\\', at - 1);
    if (backslashes % 2 == 0) return at;
  }
  return text.size();
}

/// The length of Python's spelling of a non-finite number at the start of `text`, or 0.
std::size_t non_finite_length(std::string_view text) {
  for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
    if (text.starts_with(word)) return word.size();
  }
  return 0;
}

}  // namespace

void check_json_limits(std::string_view text, int64_t most_values) {
  int depth = 0;
  int64_t values = 0;
  // For its error message, the parser keeps all since the last string or number began, and spells
  // a line break with 8 bytes.
  int64_t kept = 0;
  bool at_value = true;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto c = static_cast<unsigned char>(text[i]);
    kept += c < ' ' ? 8 : 1;
    if (c == '"') {
      const std::size_t end = closing_quote(text, i);
      kept = static_cast<int64_t>(end - i);
      i = end;
    } else if (c >= '0' && c <= '9') {
      if (at_value) kept = 0;
      at_value = false;
    } else if (c == ',' || c == '[' || c == '{') {
      at_value = true;
      if (++values > most_values) throw oversized_json(cat(most_values, " values"));
      if (c != ',' && ++depth > kDeepestJson) {
        throw oversized_json(cat(kDeepestJson, " nested levels"));
      }
    } else if (c == ']' || c == '}') {
      --depth;
    }
    if (kept > kLongestJsonToken) {
      throw oversized_json(format_byte_size(kLongestJsonToken) + " for one value or gap");
    }
  }
}

std::optional<std::string> json_from_utf16(std::string_view text) {
  if (!text.starts_with("\xfe\xff") && !text.starts_with("\xff\xfe")) return std::nullopt;
  // A byte that is left over is the line break that a Unix tool added.
  std::size_t unread = text.size() / 2 * 2;
  std::string narrow(std::min<std::size_t>(unread / 2 * 3, kLongestJson), '\0');
  std::size_t room = narrow.size();
  char* from = const_cast<char*>(text.data());
  char* to = narrow.data();

  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<std::intptr_t>(converter) == -1)
    throw failure("is UTF-16, which iconv cannot convert here; save it as UTF-8");
  const int code = iconv(converter, &from, &unread, &to, &room) == SIZE_MAX ? errno : 0;
  iconv_close(converter);
  if (code == E2BIG) throw oversized_json(format_byte_size(kLongestJson));
  if (code != 0)
    throw failure("not valid JSON: bad UTF-16 at byte ", from - text.data(), "; save it as UTF-8");
  narrow.resize(narrow.size() - room);
  return narrow;
}

std::optional<std::string> json_with_nulls(std::string_view text) {
  std::string plain;
  std::size_t copied = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') {
      i = closing_quote(text, i);
    } else if (text[i] == 'N' || text[i] == 'I' || text[i] == '-') {
      const std::size_t length = non_finite_length(text.substr(i));
      if (length == 0) continue;
      plain.append(text.substr(copied, i - copied)).append("null");
      copied = i + length;
      i = copied - 1;
    }
  }
  if (copied == 0) return std::nullopt;
  plain.append(text.substr(copied));
  return plain;
}

std::string printable_json(std::string text) {
  const auto is_plain = [](unsigned char c) { return c < 0x7f; };
  if (std::ranges::all_of(text, is_plain)) return text;
  std::string safe;
  for (std::string_view rest = text; !rest.empty();) {
    const Character next = first_character(rest).value_or(Character{0, 1});
    if (next.code < 0x7f || is_printable(next.code)) {
      safe += rest.substr(0, next.length);
    } else {
      safe += cat("\\u", std::hex, std::setw(4), std::setfill('0'), next.code);
    }
    rest.remove_prefix(next.length);
  }
  return safe;
}

}  // namespace tpload
