#pragma once

#include <ctime>

#include "backends/http/client.h"
#include "backends/http/s3/aws_settings.h"

namespace tpload::http {

struct AwsCredentials {
  std::string source;  ///< For messages: "the environment".
  std::string key_id;  ///< Empty for unsigned requests.
  std::string secret;
  std::string session_token;
  std::optional<std::time_t> expires_at;

  Identity identity(const std::string& region, const std::string& service) const;
};

/// The first of AWS's sources that is set up: the environment, a web identity, the profile, the
/// container's role, the instance's role. Throws if that one fails.
AwsCredentials find_credentials(const AwsSettings& settings);

/// The <Code> of an error reply; its <Message> may quote a key. Empty if there is none.
std::string aws_error_code(const Reply& reply);

}  // namespace tpload::http
