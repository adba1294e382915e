#pragma once

#include <map>
#include <optional>
#include <string>

namespace tpload::http {

/// What AWS's own tools would take from the environment and from their two shared files.
class AwsSettings {
 public:
  /// Throws if AWS_PROFILE names a profile that is in neither file.
  AwsSettings();

  const std::string& profile() const { return profile_; }

  /// A key of an indented block is named as in "s3.addressing_style".
  std::optional<std::string> of_profile(const std::string& profile, const std::string& key) const;

  std::string region() const;
  std::string ca_file() const;

  /// What was set in place of AWS's own, for "s3" or "sts".
  std::optional<std::string> endpoint(const std::string& service) const;

 private:
  std::optional<std::string> find(const std::string& section, const std::string& key) const;
  void read_file(const std::string& path, const std::string& section_prefix);

  std::string profile_;
  std::map<std::string, std::map<std::string, std::string>> sections_;  ///< By "profile NAME".
};

/// "s3.eu-west-1.amazonaws.com".
std::string aws_host(const std::string& service, const std::string& region);

}  // namespace tpload::http
