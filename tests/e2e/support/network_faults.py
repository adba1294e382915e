"""What a server does to an Exchange: faults that a retry gets past, and final ones."""

BEFORE_A_BODY = {
    "429": lambda it: it.answer(429),
    "500": lambda it: it.answer(500, "<Error><Code>InternalError</Code></Error>"),
    "502": lambda it: it.answer(502, "<html>Bad gateway</html>"),
    "503": lambda it: it.answer(503),
    "504": lambda it: it.answer(504),
    "reset": lambda it: it.reset(),
    "stall": lambda it: it.stall(),
}
PASSING = BEFORE_A_BODY | {
    "no body": lambda it: it.send_file(cut=0),
    "short body": lambda it: it.send_file(cut=0.37),
    "short body of no length": lambda it: it.send_file(cut=0.5, headers={"Content-Length": None}),
    "reset in the body": lambda it: (it.send_file(cut=0.6), it.reset()),
    "stall in the body": lambda it: (it.send_file(cut=0.2), it.stall()),
    "a part of the range": lambda it: it.send_file(most=777),
}
# Each with the words of its error.
FINAL = {
    "no ranges": (lambda it: it.send_file(ranges=False), "ignores Range requests"),
    "another range": (lambda it: it.send_file(shift=-1), "sent the range"),
    "no Content-Range": (
        lambda it: it.send_file(headers={"Content-Range": None}),
        "sent the range",
    ),
    "gzip": (lambda it: it.send_file(headers={"Content-Encoding": "gzip"}), "uncompressed"),
    "another tag": (lambda it: it.send_file(headers={"ETag": '"new"'}), "was replaced"),
    "412": (lambda it: it.answer(412), "was replaced"),
    "removed": (lambda it: it.answer(404), "replaced or removed"),
    "403": (lambda it: it.answer(403), "has not expired"),
    "a loop": (lambda it: it.answer(302, headers={"Location": it.path}), "redirects more than"),
}
