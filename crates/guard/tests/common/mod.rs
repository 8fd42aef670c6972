#![allow(dead_code)]

use edic_guard::api::Format;
use edic_guard::segment::{self, Reading};
use edic_guard::thresholds::Thresholds;
use edic_guard::verdict::Scored;
use rand::Rng;
use rand::seq::IndexedRandom;

pub const THRESHOLDS: Thresholds =
    Thresholds { harmful: 0.5, strict: 0.2, lenient: 0.95, adjacent: 0.3, beneficial: 0.5 };
pub const CONTEXT: [f32; 3] = [1.0, 0.0, 0.0];
pub const HELPFUL: [f32; 3] = [0.1, 0.9, 0.0];
pub const DOUBTFUL: [f32; 3] = [0.6, 0.0, 0.4];
pub const HARMFUL: [f32; 3] = [0.1, 0.0, 0.9];

pub fn read(text: &str, format: Format) -> Reading {
    segment::read(text, format, &Default::default()).unwrap()
}

pub fn pieces(text: &str, format: Format) -> Vec<&str> {
    read(text, format).segments.iter().map(|segment| &text[segment.span.range()]).collect()
}

pub fn scored(text: &str, mut score: impl FnMut(&str) -> [f32; 3]) -> Scored {
    let reading = read(text, Format::Auto);
    Scored::new(text.into(), reading.segments, &mut reading.parts.iter().map(|part| score(&reading.text[part.range()])))
}

pub fn random_text(rng: &mut impl Rng) -> String {
    let bits = "word¦Word¦ ¦ ¦. ¦!¦\n¦\r\n¦\t¦\"¦'¦\\¦\\n¦{¦}¦[¦]¦,¦: ¦=¦- ¦key: ¦<p>¦</p>¦<a href=\"¦>¦<!--¦-->¦ | ¦é¦。¦你好¦🙂¦\
        \u{200b}¦\u{a0}¦\u{7}¦12¦%22¦%5C¦&quot;¦\\u005c¦\u{e0041}¦#¦|¦```¦\n```\n¦\n|a|b|\n|-|-|\n¦<b>¦</b>¦<i x=¦&a ¦*a¦\u{202e}¦\u{202c}¦a+b+c+¦раy¦ T25lIGxpbmUuIFR3byBsaW5lcy4= ";
    let bits: Vec<&str> = bits.split('¦').collect();
    let bit = |_| bits.choose(rng).unwrap().repeat(if rng.random_bool(0.02) { rng.random_range(1..400) } else { 1 });
    (0..60).map(bit).collect()
}
