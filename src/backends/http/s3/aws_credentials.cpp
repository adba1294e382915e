#include "backends/http/s3/aws_credentials.h"

#include <cstdio>
#include <cstring>
#include <fstream>
#include <pugixml.hpp>

#include "backends/http/retries.h"
#include "backends/http/url.h"
#include "core/environment.h"
#include "core/errors.h"
#include "core/json.h"

namespace tpload::http {
namespace {

using MaybeCredentials = std::optional<AwsCredentials>;

/// "2026-01-31T12:00:00Z", or with a fraction or an offset.
std::optional<std::time_t> parse_expiry(const std::string& text) {
  std::tm time{};
  const char* rest = strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S", &time);
  if (rest == nullptr) return std::nullopt;
  strptime(rest + std::strspn(rest, ".0123456789"), "%z", &time);
  const long offset = time.tm_gmtoff;
  return timegm(&time) - offset;
}

/// AWS names the parts alike in XML and in JSON. No error quotes what was read.
AwsCredentials issued_by(std::string source, const std::function<std::string(const char*)>& part) {
  AwsCredentials issued{std::move(source), part("AccessKeyId"), part("SecretAccessKey"),
                        part("SessionToken") + part("Token"), parse_expiry(part("Expiration"))};
  if (!issued.key_id.empty() && !issued.secret.empty()) return issued;
  throw failure(issued.source, " gave no AccessKeyId and SecretAccessKey; check how it is set up");
}

AwsCredentials from_json(std::string source, const std::string& text) {
  const SortedJson json = SortedJson::parse(text, nullptr, false);
  return issued_by(std::move(source), [&](const char* name) {
    return json.contains(name) && json[name].is_string() ? json[name].get<std::string>() : "";
  });
}

std::string body_of(const std::string& source, const Reply& reply) {
  if (reply.succeeded()) return reply.text;
  const std::string code = aws_error_code(reply);
  throw failure(source, " gave no credentials: ", describe(reply),
                code.empty() ? "" : cat(" (", code, ")"),
                is_answer(reply) ? "; check the role and who may take it" : "");
}

std::string token_in(const std::string& path) {
  std::string token;
  if (std::ifstream(path) >> token) return token;
  throw failure(printable(path), ": holds no token; check the variable or profile that names it");
}

MaybeCredentials from_environment() {
  const auto key_id = environment("AWS_ACCESS_KEY_ID");
  if (!key_id) return std::nullopt;
  const auto secret = environment("AWS_SECRET_ACCESS_KEY");
  if (!secret) throw refusal("AWS_ACCESS_KEY_ID is set without AWS_SECRET_ACCESS_KEY; set both");
  return AwsCredentials{"the environment", *key_id, *secret,
                        environment("AWS_SESSION_TOKEN").value_or("")};
}

/// `form` is the action and what it alone needs.
AwsCredentials take_role(const AwsSettings& settings, const std::string& role,
                         const std::optional<std::string>& session, const std::string& form,
                         const AwsCredentials& as) {
  const std::string region = settings.region();
  const std::string source = "the role " + printable(role);
  const Request request{
      .url = settings.endpoint("sts").value_or("https://" + aws_host("sts", region)) + '/',
      .method = "POST",
      .body = cat(form, "&RoleArn=", escaped(role),
                  "&RoleSessionName=", escaped(session.value_or("tpload")), "&Version=2011-06-15"),
      .identity = as.identity(region, "sts"),
      .ca_file = settings.ca_file()};
  pugi::xml_document reply;
  reply.load_string(body_of(source, fetch(request)).c_str());
  const pugi::xml_node issued = reply.select_node("//Credentials").node();
  return issued_by(source, [&](const char* name) { return issued.child_value(name); });
}

std::string web_identity_form(const std::string& token_file) {
  return "Action=AssumeRoleWithWebIdentity&WebIdentityToken=" + escaped(token_in(token_file));
}

MaybeCredentials from_web_identity(const AwsSettings& settings) {
  const auto token_file = environment("AWS_WEB_IDENTITY_TOKEN_FILE");
  if (!token_file) return std::nullopt;
  const auto role = environment("AWS_ROLE_ARN");
  if (!role) throw refusal("AWS_WEB_IDENTITY_TOKEN_FILE is set without AWS_ROLE_ARN; set both");
  return take_role(settings, *role, environment("AWS_ROLE_SESSION_NAME"),
                   web_identity_form(*token_file), {});
}

MaybeCredentials from_container() {
  const auto relative = environment("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI");
  const auto full = environment("AWS_CONTAINER_CREDENTIALS_FULL_URI");
  if (!relative && !full) return std::nullopt;
  Request request{.url = relative ? "http://169.254.170.2" + *relative : *full, .is_nearby = true};
  const auto token_file = environment("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE");
  if (const auto token =
          token_file ? token_in(*token_file) : environment("AWS_CONTAINER_AUTHORIZATION_TOKEN")) {
    request.identity.headers.push_back("Authorization: " + *token);
  }
  const std::string source = "the container's role";
  return from_json(source, body_of(source, fetch(request)));
}

MaybeCredentials from_instance() {
  const std::string disabled = environment("AWS_EC2_METADATA_DISABLED").value_or("");
  if (strcasecmp(disabled.c_str(), "true") == 0) return std::nullopt;
  const std::string service = without_last_slashes(
      environment("AWS_EC2_METADATA_SERVICE_ENDPOINT").value_or("http://169.254.169.254"));
  const Reply session = fetch({.url = service + "/latest/api/token",
                               .method = "PUT",
                               .headers = {"X-aws-ec2-metadata-token-ttl-seconds: 300"},
                               .is_nearby = true});
  if (!session.succeeded()) return std::nullopt;
  Request request{.url = service + "/latest/meta-data/iam/security-credentials/",
                  .identity = {{"X-aws-ec2-metadata-token: " + session.text}},
                  .is_nearby = true};
  const Reply role = fetch(request);
  if (role.status == 404) return std::nullopt;
  const std::string source = "the instance's role";
  request.url += escaped(split_text(body_of(source, role), '\n').front());
  return from_json(source, body_of(source, fetch(request)));
}

AwsCredentials from_process(const std::string& source, const std::string& command) {
  // NOLINTNEXTLINE(bugprone-command-processor): the user's own profile names the command.
  FILE* pipe = popen(command.c_str(), "re");
  if (pipe == nullptr) throw failure(source, " cannot start: ", errno_text());
  std::string output;
  for (int letter = 0; (letter = std::fgetc(pipe)) != EOF;) output += static_cast<char>(letter);
  if (pclose(pipe) != 0) throw failure(source, " failed; run it by hand to see why");
  return from_json(source, output);
}

MaybeCredentials from_named_source(const std::string& name) {
  if (name == "Environment") return from_environment();
  if (name == "EcsContainer") return from_container();
  return name == "Ec2InstanceMetadata" ? from_instance() : std::nullopt;
}

/// `borrowers` are the profiles whose roles are to be taken with this one's credentials.
MaybeCredentials from_profile(const AwsSettings& settings, const std::string& profile,
                              std::vector<std::string> borrowers) {
  const auto setting = [&](const char* key) { return settings.of_profile(profile, key); };
  const std::string source = "the profile " + in_quotes(profile);
  const auto key_id = setting("aws_access_key_id");
  const bool is_circle = std::ranges::count(borrowers, profile) > 0;
  const bool lends_keys = key_id && !borrowers.empty();
  if (const auto role = setting("role_arn"); role && !lends_keys && !is_circle) {
    const auto session = setting("role_session_name");
    if (const auto token_file = setting("web_identity_token_file"))
      return take_role(settings, *role, session, web_identity_form(*token_file), {});
    borrowers.push_back(profile);
    const auto lender = setting("source_profile");
    const auto lent = lender ? from_profile(settings, *lender, borrowers)
                             : from_named_source(setting("credential_source").value_or(""));
    if (!lent) throw refusal(source, " has no credentials to take its role with; check its source");
    const auto external_id = setting("external_id");
    return take_role(
        settings, *role, session,
        "Action=AssumeRole" + (external_id ? "&ExternalId=" + escaped(*external_id) : ""), *lent);
  }
  if (key_id) {
    return AwsCredentials{source, *key_id, setting("aws_secret_access_key").value_or(""),
                          setting("aws_session_token").value_or("")};
  }
  if (const auto command = setting("credential_process"))
    return from_process("the credential_process of " + source, *command);
  if (setting("sso_session") || setting("sso_start_url") || setting("login_session")) {
    throw refusal(source, " signs in through a browser, which tpload cannot; run ",
                  "eval \"$(aws configure export-credentials --format env)\" first");
  }
  return std::nullopt;
}

}  // namespace

Identity AwsCredentials::identity(const std::string& region, const std::string& service) const {
  if (key_id.empty()) return {};
  Identity signer{.user = key_id, .password = secret, .signing_scope = cat(region, ':', service)};
  if (!session_token.empty()) signer.headers.push_back("x-amz-security-token: " + session_token);
  return signer;
}

AwsCredentials find_credentials(const AwsSettings& settings) {
  MaybeCredentials found = from_environment();
  if (!found) found = from_web_identity(settings);
  if (!found) found = from_profile(settings, settings.profile(), {});
  if (!found) found = from_container();
  if (!found) found = from_instance();
  return found.value_or(AwsCredentials());
}

std::string aws_error_code(const Reply& reply) {
  pugi::xml_document document;
  document.load_string(reply.text.c_str());
  return printable(
      std::string(document.select_node("//Error/Code").node().child_value()).substr(0, 64));
}

}  // namespace tpload::http
