"""Addresses, AWS's files and servers' replies. The first byte tells remote_fuzzer.cpp which."""

import json

COMMIT = "0123456789abcdef" * 2 + "01234567"
ISSUED = {"AccessKeyId": "key", "SecretAccessKey": "secret", "Token": "token"}
PROFILES = """\ufeff# A comment
[default]
region = cn-north-1
services = own
s3 =
  addressing_style = virtual
[profile other] ; another
Endpoint_URL=http://other.invalid//\r
[services own]
s3 =
\tendpoint_url = http://own.invalid
"""


def element(name, *children):
    return f"<{name}>{''.join(children)}</{name}>"


def page(*more):
    files = element("Contents", element("Key", "folder/a&amp;b.safetensors"))
    folders = element("CommonPrefixes", element("Prefix", "folder/inner/"))
    return '200\n\n<?xml version="1.0"?>' + element("ListBucketResult", files, folders, *more)


def ranged(first, last, size, *headers):
    head = [f"Content-Range: bytes {first}-{last}/{size}", f"Content-Length: {last + 1 - first}"]
    return "\n".join(["206", *head, *headers, "", "x" * (last + 1 - first)])


def texts():
    yield "ahttps://user:p%40ss@web.invalid:8443/a b/%C3%A9/../c?signature=1#part"
    yield from ("ahttp://[::1]:80/", "as3://bucket/a?b/c", "ahf://org/name@refs/pr/1/inner/")
    yield from ("c" + PROFILES, "k" + PROFILES)
    yield "j200\n\n" + json.dumps(ISSUED | {"Expiration": "2026-01-31T12:00:00.5+01:00"})
    parts = ISSUED | {"Expiration": "2026-01-31T12:00:00Z"}
    yield "x200\n\n" + element("R", element("Credentials", *map(element, parts, parts.values())))
    for code in "ExpiredToken", "NoSuchBucket":
        error = element("Error", element("Code", code))
        yield from (f"{kind}400\nx-amz-bucket-region: eu-west-1\n\n{error}" for kind in "sx")
    goes_on = element("IsTruncated", "true"), element("NextContinuationToken", "next")
    yield f"s{page(*goes_on)}\0{page()}"
    files = [{"rfilename": name} for name in ("folder/config.json", "folder/a/b", "other")]
    yield "h200\n\n" + json.dumps({"sha": COMMIT, "siblings": files})
    yield "h401\nX-Error-Code: GatedRepo\n\n"
    date = "Last-Modified: Thu, 01 Jan 2026 00:00:00 GMT"
    for headers in ['ETag: "tag"'], [date, "Content-Encoding: identity"]:
        ranges = [(0, 9), (90, 93), (94, 97)]
        yield "r" + "\0".join(ranged(first, last, 98, *headers) for first, last in ranges)
    yield from ("r200\n\nwhole", "r416\n\n")


def remote_seeds():
    return (text.encode() for text in texts())
