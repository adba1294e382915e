#pragma once

#include <string>
#include <vector>

namespace tpload::http {

/// What this thread's next requests get, in turn; any other request gets 404. A reply is its
/// status on a line, lines of headers, an empty line, and its body.
void script_replies(std::vector<std::string> replies);

}  // namespace tpload::http
