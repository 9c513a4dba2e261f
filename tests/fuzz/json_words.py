"""What is worth inserting into any JSON."""

JSON_WORDS = [
    *b'[ ] { } , : " [] {} null true false NaN Infinity -Infinity -0 -0.0 1.0 1e2 1e400'.split(),
    *rb"\u0000 \ud800 \udc00 \ud83d\ude00 \\ \" \n 1e-400 3.4028236e38 65520 0.1".split(),
    *(b"%d" % (sign * 2**bits) for sign in (1, -1) for bits in (7, 8, 31, 32, 63, 64)),
    *(b"%d" % number for number in (2**53 + 1, 2**63 - 1, 2**64 - 1, -(2**63) - 1, 10**40)),
    *(b"\xef\xbb\xbf", b"\xff", b"\xc3\xa9", b"\xed\xa0\x80", b"\0", b"\r\n", b'"x":1,'),
]
