//! Compiles the gRPC definition, without protoc.

use prost::Message;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["edic/v1/guard.proto"], ["proto"])?;
    let out = std::path::PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out.join("descriptors.bin"), descriptors.encode_to_vec())?;
    let builder = tonic_prost_build::configure().message_attribute(".edic.v1", "#[derive(serde::Deserialize)]");
    // An unlabelled document has no `uncertain`.
    let builder = builder.field_attribute(".edic.v1.ClassifiedDocument.uncertain", "#[serde(default)]");
    Ok(builder.compile_fds(descriptors)?)
}
