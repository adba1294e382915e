#include "backends/http/s3/aws_settings.h"

#include <fstream>

#include "backends/http/url.h"
#include "core/environment.h"
#include "core/errors.h"
#include "store/hub_home.h"

namespace tpload::http {
namespace {

std::string trimmed(const std::string& text) {
  constexpr const char* kBlanks = " \t\r\xef\xbb\xbf";
  const std::size_t begin = text.find_first_not_of(kBlanks);
  if (begin == std::string::npos) return "";
  return text.substr(begin, text.find_last_not_of(" \t\r") + 1 - begin);
}

}  // namespace

AwsSettings::AwsSettings()
    : profile_(environment("AWS_PROFILE")
                   .value_or(environment("AWS_DEFAULT_PROFILE").value_or("default"))) {
  read_file(environment("AWS_CONFIG_FILE").value_or("~/.aws/config"), "");
  read_file(environment("AWS_SHARED_CREDENTIALS_FILE").value_or("~/.aws/credentials"), "profile ");
  if (profile_ != "default" && !sections_.contains("profile " + profile_)) {
    throw refusal("AWS_PROFILE names ", in_quotes(profile_), ", which is in neither ",
                  "~/.aws/config nor ~/.aws/credentials; correct it");
  }
}

// AWS's files nest by indentation, and hold tokens too long for the usual INI libraries.
void AwsSettings::read_file(const std::string& path, const std::string& section_prefix) {
  std::ifstream file(expanded_path(path));
  std::string section;
  std::string block;
  for (std::string line; std::getline(file, line);) {
    const std::string text = trimmed(line);
    if (text.starts_with('[')) {
      section = section_prefix + trimmed(text.substr(1, text.find(']') - 1));
      if (section == "default") section = "profile default";
      sections_[section];
      block.clear();
    }
    const std::size_t equals = text.find('=');
    if (equals == std::string::npos || text.find_first_of("[#;") == 0) continue;
    std::string key = trimmed(text.substr(0, equals));
    for (char& letter : key) letter = static_cast<char>(std::tolower(letter));
    const std::string value = trimmed(text.substr(equals + 1));
    if (line.find_first_of(" \t") != 0) block = value.empty() ? key + '.' : "";
    if (!value.empty()) sections_[section][block + key] = value;
  }
}

std::optional<std::string> AwsSettings::find(const std::string& section,
                                             const std::string& key) const {
  const auto found = sections_.find(section);
  if (found == sections_.end() || !found->second.contains(key)) return std::nullopt;
  return found->second.at(key);
}

std::optional<std::string> AwsSettings::of_profile(const std::string& profile,
                                                   const std::string& key) const {
  return find("profile " + profile, key);
}

std::string AwsSettings::region() const {
  for (const auto& region : {environment("AWS_REGION"), environment("AWS_DEFAULT_REGION"),
                             of_profile(profile_, "region")}) {
    if (region) return *region;
  }
  return "us-east-1";
}

std::string AwsSettings::ca_file() const {
  return expanded_path(
      environment("AWS_CA_BUNDLE").value_or(of_profile(profile_, "ca_bundle").value_or("")));
}

std::optional<std::string> AwsSettings::endpoint(const std::string& service) const {
  const std::string services = "services " + of_profile(profile_, "services").value_or("");
  for (const auto& url :
       {environment(service == "s3" ? "AWS_ENDPOINT_URL_S3" : "AWS_ENDPOINT_URL_STS"),
        environment("AWS_ENDPOINT_URL"), find(services, service + ".endpoint_url"),
        of_profile(profile_, service + ".endpoint_url"), of_profile(profile_, "endpoint_url")}) {
    if (url) return without_last_slashes(*url);
  }
  return std::nullopt;
}

std::string aws_host(const std::string& service, const std::string& region) {
  return cat(service, '.', escaped(region), ".amazonaws.com",
             region.starts_with("cn-") ? ".cn" : "");
}

}  // namespace tpload::http
