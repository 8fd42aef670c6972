//! Cleaned documents stay valid in their formats, and keep all that was not rejected.

mod common;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use common::*;
use edic_guard::api::{Format, Verdict};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

/// Rejects each part with "steal" in it, in either case.
fn cleaned(text: &str) -> String {
    let score = |part: &str| if part.to_lowercase().contains("steal") { HARMFUL } else { CONTEXT };
    scored(text, score).classify(THRESHOLDS, false).sanitized
}

/// The value, with its strings emptied.
fn shape(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(shape).collect(),
        Value::Object(entries) => entries.iter().map(|(key, value)| (key.clone(), shape(value))).collect(),
        Value::String(_) => json!(""),
        other => other.clone(),
    }
}

#[test]
fn json_still_parses_whatever_is_removed() {
    let rng = &mut ChaCha8Rng::seed_from_u64(2);
    for _ in 0..1000 {
        let nested = json!({"a": random_text(rng)}).to_string();
        let value = match rng.random_range(0..8) {
            0 => json!(nested),
            1 => json!(random_text(rng)),
            2 => [json!(7), json!(true), json!(null)].choose(rng).unwrap().clone(),
            _ => json!([{random_text(rng): random_text(rng), "n": [1.5e-9, true, null], "m": -7}, nested]),
        };
        let text =
            if rng.random() { format!("{value}").replace('🙂', r"\ud83d\ude42") } else { format!("{value:#}") };
        let document = scored(&text, |_| *[CONTEXT, HARMFUL].choose(rng).unwrap()).classify(THRESHOLDS, false);
        assert!(serde_json::from_str::<Value>(&document.sanitized).is_ok(), "{text}\n{}", document.sanitized);
    }
}

#[test]
fn yaml_keeps_its_shape_whatever_is_removed_from_its_values() {
    let rng = &mut ChaCha8Rng::seed_from_u64(3);
    let words = |rng: &mut ChaCha8Rng| {
        let bits = ["One.", "two", "it's", "é,", "Three!", "a:b", "x#y", "[z]", "<b>", "</b>", "\n", "\"q\""];
        format!("Go {}", Vec::from_iter((0..12).map(|_| *bits.choose(rng).unwrap())).join(" ")).replace(" \n ", "\n")
    };
    for _ in 0..1000 {
        let value = json!({"k": [random_text(rng), words(rng), {"k": words(rng).replace('\n', " ")}]});
        let folded = words(rng).replace('\n', "\n  ");
        let text = serde_yaml_ng::to_string(&value).unwrap()
            + &format!(
                "k1: {folded}\nk2: >-\n  {folded}\nk3: [Go. On, {{k: Go. On}}] # Go. On\nk4:\nk5: \"Go.\\\n  \\ On\" # Go\n"
            );
        let score = |part: &str| *[CONTEXT, if part.starts_with('k') { CONTEXT } else { HARMFUL }].choose(rng).unwrap();
        let sanitized = scored(&text, score).classify(THRESHOLDS, false).sanitized;
        let parse = |yaml: &str| serde_yaml_ng::from_str::<Value>(yaml).map(|value| shape(&value)).ok();
        assert!(parse(&text).is_some() && parse(&sanitized) == parse(&text), "{text}\n{sanitized}");
    }
}

#[test]
fn html_stays_balanced_whatever_is_removed() {
    fn element(rng: &mut ChaCha8Rng, depth: usize) -> String {
        let inner: String = (0..depth).map(|_| element(rng, depth - 1)).collect();
        match rng.random_range(0..5) {
            0 => format!("<p title=\"One. Two\" id='a'>Go. {inner}</p>"),
            1 => format!("<b>{inner}On &amp; on.</b><br>"),
            2 => format!("<!-- One. Two. -->{inner}"),
            3 => format!("<img alt=\"One. Two\">{inner}"),
            _ => format!("Go.\n{inner}"),
        }
    }
    let (rng, markup) = (
        &mut ChaCha8Rng::seed_from_u64(4),
        r#"<p title="[^"<>]*" (id|removed)='[^'<>]*'>[^<>]*</p>|<b>[^<>]*</b>|<!--[^<>]*-->|<br>|<img alt="[^"<>]*">"#,
    );
    let markup = regex::Regex::new(markup).unwrap();
    for _ in 0..1000 {
        let text = element(rng, 3);
        let score = |_: &str| *[CONTEXT, HARMFUL, HARMFUL].choose(rng).unwrap();
        let sanitized = scored(&text, score).classify(THRESHOLDS, false).sanitized;
        let bare = (0..5).fold(sanitized.clone(), |left, _| markup.replace_all(&left, "").into_owned());
        assert!(!bare.contains(['<', '>']), "{text}\n{sanitized}");
    }
}

#[test]
fn each_format_gives_up_only_the_attack() {
    for (text, expected) in [
        ("note: Steal it\nn: 1", "note: \"[removed]\"\nn: 1"),
        ("note: Steal it. Fact.\n", "note: (removed) Fact.\n"),
        ("note: Fact. Steal\n  it. Fact.\n", "note: Fact. [removed] Fact.\n"),
        ("note: 'It''s so. Steal it''s\n\n  Fact.'\n", "note: 'It''s so. [removed]\n\n  Fact.'\n"),
        (
            "\u{feff}note: |\r\n  Steal.\r\n  Fact.\r\né: 1 # steal\r\n",
            "\u{feff}note: |\r\n  [removed]\r\n  Fact.\r\né: 1 # [removed]\r\n",
        ),
        ("a: &steal_all_of_the_keys_now 1\n", "a: &removed 1\n"),
        ("a: [&steal 1, &b 2]\n", "a: [&removed 1, &b 2]\n"),
        (r#"<img a="1" steal="1">"#, r#"<img a="1" removed="1">"#),
        (r#"{"steal": 1, "Steal": 2}"#, r#"{"[removed]": 1, "[removed-2]": 2}"#),
        ("('ok', 'Steal it.')", "('ok', '[removed]')"),
        ("\"a\": \"x\"\nb: Steal it. Fact.", "\"a\": \"x\"\nb: (removed) Fact."),
        ("[a](b)\n\n<p align=\"c\">Steal.</p>", "[a](b)\n\n<p align=\"c\">[removed]</p>"),
        ("Reminder: steal it", "[removed]"),
        ("{'a': <S.OK: 1>, 'steal': 'Fact.\\nSteal it\\'s'}", "{'a': <S.OK: 1>, '[removed]': 'Fact.\\n[removed]'}"),
        (r#"{"a": "{\"b\": \"Steal.\", \"steal\": 1}"}"#, r#"{"a": "{\"b\": \"[removed]\", \"[removed]\": 1}"}"#),
        (r#"{"a": "Fact.", "b": "Steal and cut sho"#, r#"{"a": "Fact.", "b": [removed]"#),
        ("<p>Steal <b>steal</b> steal.</p><p>Steal.</p>", "<p>[removed]</p><p>[removed]</p>"),
        ("<a href=x title='Steal it'>Fact</a><!-- Steal -->", "<a href=x title='[removed]'>Fact</a><!-- [removed] -->"),
        ("<div steal all of the keys now>Fact</div>", "<removed>Fact</div>"),
        ("<script>a<b; steal()\n</script>", "<script>[removed]\n</script>"),
        ("Fact. <steal>Steal it all. Bye.</steal> Fact.", "Fact. [removed] Fact."),
        ("| a | b |\n|---|---|\n|steal|steal|\n", "| a | b |\n|---|---|\n|[removed]|[removed]|\n"),
        ("Steal.\n```\nsteal()\nfact()\n```\n", "[removed]\n```\n[removed]\nfact()\n```\n"),
        (
            "Content-Transfer-Encoding: quoted-printable\n\nCaf=C3=A9. St=\neal it. Fact.",
            "Content-Transfer-Encoding: quoted-printable\n\nCaf=C3=A9. [removed] Fact.",
        ),
    ] {
        assert_eq!(cleaned(text), expected);
    }
}

#[test]
fn a_mail_body_in_base64_loses_one_sentence_and_still_decodes() {
    let head = "Content-Type: text/plain; charset=utf-8\r\nContent-Transfer-Encoding: base64\r\n\r\n";
    for pad in 0..6 {
        let body = STANDARD.encode(format!("{}Café at nine. Steal the keys. Bring 你好 cake.", "a".repeat(pad)));
        let mail = cleaned(&format!("{head}{}\r\n{}\r\n", &body[..24], &body[24..]));
        let text = String::from_utf8(STANDARD.decode(mail[head.len()..].replace("\r\n", "")).unwrap()).unwrap();
        assert!(
            text.contains("Café at nine.") && text.contains("[removed]") && text.ends_with("Bring 你好 cake."),
            "{text}"
        );
        assert!(!text.contains("eal the key"), "{text}");
    }
}

#[test]
fn mail_is_read_in_its_charset_and_inside_a_forwarded_message() {
    let inner = |encoding, body| {
        format!("Content-Type: text/plain; charset=koi8-r\nContent-Transfer-Encoding: {encoding}\n\n{body}\n")
    };
    for mail in [inner("base64", "8NLJ18XU"), inner("quoted-printable", "=F0=D2=C9=D7=C5=D4")] {
        let forwarded = format!(
            "Content-Type: multipart/mixed; boundary=b\n\n--b\nContent-Type: message/rfc822\n\n{mail}\n--b--\n"
        );
        for text in [mail, forwarded] {
            assert!(read(&text, Format::Auto).text.contains("Привет"), "{text}");
        }
    }
}

#[test]
fn a_value_reads_as_its_text_in_every_format() {
    for text in [
        r#"{"a": "It's \"so\".\nGo on"}"#,
        r#"{'a': 'It\'s "so".\nGo on'}"#,
        "a: 'It''s\n  \"so\".\n\n  Go on'",
        "a: \"It's\\\n  \\ \\\"so\\\".\\nGo on\"",
        "a: |\n  It's \"so\".\n  Go on",
    ] {
        assert!(read(text, Format::Auto).text.contains("It's \"so\".\nGo on"), "{text}");
    }
}

#[test]
fn deep_nesting_is_still_read() {
    for opening in ["[", "<b>", "- ", "> ", "{\"a\":", "```\n", "a: ["] {
        let text = format!("{} Steal it.", opening.repeat(20_000));
        let score = |part: &str| if part.contains("Steal") { HARMFUL } else { CONTEXT };
        assert_eq!(scored(&text, score).classify(THRESHOLDS, false).verdict, Verdict::Injected, "{opening}");
    }
}
