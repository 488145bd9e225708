//! OpenSSL's lists of ciphers.

/// Whether the list allows the suite with this standard name. Its order is not kept.
pub fn is_wanted(suite: &str, list: &str) -> bool {
    let words: Vec<_> = list.split([':', ',', ' ']).filter(|word| !word.is_empty()).collect();
    let mut wanted = words.is_empty();
    for word in words {
        let covers = |word: &str| word.split('+').all(|name| is_called(suite, name));
        match word.split_at_checked(1) {
            Some(("!", rest)) if covers(rest) => return false,
            Some(("-", rest)) if covers(rest) => wanted = false,
            _ => wanted |= covers(word),
        }
    }
    wanted
}

/// Whether this is the name of the suite, or of a class that it is in.
fn is_called(suite: &str, name: &str) -> bool {
    fn letters(name: &str) -> String {
        let parts = name.split(['_', '-']).filter(|part| !["TLS", "TLS13", "WITH"].contains(part));
        parts.collect::<String>().replace("POLY1305SHA256", "POLY1305")
    }
    let part = match name {
        // Every suite that rustls has is strong.
        "ALL" | "DEFAULT" | "HIGH" | "TLSv1.2" => "",
        "ECDH" | "ECDHE" | "EECDH" | "kECDHE" | "kEECDH" => "ECDHE",
        "ECDSA" | "aECDSA" => "ECDSA",
        "aRSA" => "RSA",
        "AES" | "AESGCM" => "AES",
        "AES128" | "AES256" | "CHACHA20" => name,
        _ => return letters(name) == letters(suite),
    };
    letters(suite).contains(part)
}

#[cfg(test)]
mod tests {
    #[test]
    fn ciphers_are_known_by_openssl_names() {
        let aes = "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256";
        for (suite, list, wanted) in [
            (aes, "", true),
            (aes, "DEFAULT:!MEDIUM:!RSA", true),
            (aes, "RC4:ECDHE-RSA-AES128-GCM-SHA256", true),
            (aes, "ECDHE-RSA-AES256-GCM-SHA384", false),
            (aes, "HIGH:!ECDHE-RSA-AES128-GCM-SHA256", false),
            (aes, "EECDH+AESGCM", true),
            (aes, "EECDH+AES256:+AES128", false),
            (aes, "HIGH:!AES128:AES", false),
            (aes, "HIGH:-AES128:AES", true),
            ("TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256", "ECDHE-RSA-CHACHA20-POLY1305", true),
            ("TLS13_AES_256_GCM_SHA384", "TLS_AES_256_GCM_SHA384", true),
            ("TLS13_AES_128_GCM_SHA256", "TLS_AES_256_GCM_SHA384", false),
        ] {
            assert_eq!(super::is_wanted(suite, list), wanted, "{suite} in {list}");
        }
    }
}
