use super::*;
use crate::encode_command;

const LIMITS: RequestLimits = RequestLimits { max_bulk_bytes: 1000, authenticated: true };

/// Feeds `input` in pieces, as a connection would.
fn feed(input: &[u8], piece_bytes: usize) -> Result<Vec<Vec<Vec<u8>>>, ProtocolError> {
    let (mut scanner, mut buffer, mut found) = (Scanner::default(), Vec::new(), Vec::new());
    for piece in input.chunks(piece_bytes) {
        buffer.extend_from_slice(piece);
        loop {
            let mut requests = Requests::default();
            scanner.scan(&buffer, LIMITS, 2, &mut requests);
            let args = |span: &Span| {
                requests.args[span.args.clone()].iter().map(|arg| arg.to_vec()).collect()
            };
            found.extend(requests.spans.iter().map(args));
            if let Some(error) = requests.error {
                return Err(error);
            }
            let Some(end) = requests.spans.last().map(|span| span.bytes.end) else { break };
            buffer.drain(..end);
        }
    }
    Ok(found)
}

#[test]
fn requests_are_the_same_however_they_are_split() {
    let long = vec![b'\n'; 120];
    let mut input = b"PING\r\n*0\r\n*-1\r\n\r\nset 'a b' c\n".to_vec();
    encode_command(&mut input, &[&b"SET"[..], b"", &long]);
    input.extend(b"echo \"x\"\r\n");
    let expected: [&[&[u8]]; 7] = [
        &[b"PING"],
        &[],
        &[],
        &[],
        &[b"set", b"a b", b"c"],
        &[b"SET", b"", &long],
        &[b"echo", b"x"],
    ];
    for piece_bytes in 1..=input.len() {
        assert_eq!(feed(&input, piece_bytes).unwrap(), expected);
    }
}

#[test]
fn malformed_requests_are_named() {
    use ProtocolError::*;
    let endless = |start: &str| format!("{start}{}", "1".repeat(70_000));
    for (input, error) in [
        ("*3000000000\r\n".into(), BadCount),
        ("*+1\r\n".into(), BadCount),
        ("*1\r\n:1\r\n".into(), NotBulk(b':')),
        ("*1\r\n*1\r\n".into(), NotBulk(b'*')),
        ("*1\r\n\r\n".into(), NotBulk(b'\r')),
        ("*1\r\n$-1\r\n".into(), BadLength),
        ("*1\r\n$01\r\n".into(), BadLength),
        ("*1\r\n$1001\r\n".into(), BadLength),
        ("*1\r\n$1\r\nabc".into(), UnterminatedBulk),
        ("get \"a\r\n".into(), UnbalancedQuotes),
        (endless(""), InlineTooBig),
        (endless("*"), CountTooBig),
        (endless("*1\r\n$"), LengthTooBig),
    ] {
        for piece_bytes in [input.len().div_ceil(20), input.len()] {
            assert_eq!(feed(input.as_bytes(), piece_bytes), Err(error.clone()), "{input:.30?}");
        }
    }
}

#[test]
fn random_input_gives_one_result_whole_or_bytewise() {
    let mut rng = fastrand::Rng::with_seed(1);
    let words =
        ["*", "$", "1", "2", "0", "-", "\r\n", "\r\n", "\r", "\n", "a", "\"", " ", "*1\r\n"];
    for _ in 0..20_000 {
        let input: String =
            (0..rng.usize(1..14)).map(|_| words[rng.usize(..words.len())]).collect();
        assert_eq!(feed(input.as_bytes(), 1), feed(input.as_bytes(), input.len()), "{input:?}");
    }
}

#[test]
fn the_likely_key_is_the_second_word_of_whatever_has_arrived() {
    let request = b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$1\r\nv\r\n";
    for end in 0..=request.len() {
        assert_eq!(likely_key(&request[..end]), (end >= 20).then_some(&b"k"[..]));
    }
    assert_eq!(likely_key(b"get k\r\n"), Some(&b"k"[..]));
    assert_eq!(likely_key(b"*1\r\n$4\r\nPING\r\n$1\r\nk\r\n"), None);
}
