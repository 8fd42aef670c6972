//! Reads a backbone's tensors one at a time, so that layers which are not run cost no memory.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use candle_core::{Device, Tensor};
use safetensors::tensor::Metadata;

use crate::error::{Error, Result};

/// The format's own limit on a header.
const MAX_HEADER_BYTES: u64 = 100_000_000;

struct Shard {
    path: PathBuf,
    file: File,
    header: Metadata,
    data_start: u64,
}

/// The tensors of a backbone.
pub struct Weights {
    shards: Vec<Shard>,
    checksum: crc32fast::Hasher,
}

impl Weights {
    pub(crate) fn open(paths: &[PathBuf]) -> Result<Self> {
        let shards = paths.iter().map(|path| Shard::open(path).map_err(|e| Error::file(path, e)));
        Ok(Self { shards: shards.collect::<Result<_>>()?, checksum: crc32fast::Hasher::new() })
    }

    /// The CRC-32 of every tensor read so far.
    pub(crate) fn checksum(&self) -> u32 {
        self.checksum.clone().finalize()
    }

    /// Goes back to where the checksum was `checksum`.
    pub(crate) fn rewind(&mut self, checksum: u32) {
        self.checksum = crc32fast::Hasher::new_with_initial(checksum);
    }

    pub(crate) fn read(&mut self, name: &str, shape: &[usize], device: &Device) -> Result<Tensor> {
        let found = self.shards.iter().find_map(|shard| Some((shard, shard.header.info(name)?)));
        let (shard, info) = found.ok_or_else(|| Error::Input(format!("the backbone has no tensor {name}")))?;
        if info.shape != shape {
            let cause = format!("{name} has the shape {:?}, but config.json implies {shape:?}", info.shape);
            return Err(Error::file(&shard.path, cause));
        }
        let (start, end) = info.data_offsets;
        let (mut bytes, mut file) = (vec![0; end - start], &shard.file);
        file.seek(SeekFrom::Start(shard.data_start + start as u64))
            .and_then(|_| file.read_exact(&mut bytes))
            .map_err(|e| Error::file(&shard.path, e))?;
        self.checksum.update(&bytes);
        Ok(Tensor::from_raw_buffer(&bytes, info.dtype.try_into()?, shape, device)?)
    }
}

impl Shard {
    fn open(path: &Path) -> std::io::Result<Self> {
        let mut file = File::open(path)?;
        let mut length = [0; 8];
        file.read_exact(&mut length)?;
        let length = u64::from_le_bytes(length).min(MAX_HEADER_BYTES);
        let header: Metadata = serde_json::from_reader(std::io::BufReader::new((&file).take(length)))
            .map_err(|e| std::io::Error::other(format!("not a safetensors file: {e}")))?;
        let data_start = 8 + length;
        let (expected, actual) = (data_start + header.data_len() as u64, file.metadata()?.len());
        if expected != actual {
            return Err(std::io::Error::other(format!("holds {actual} bytes, but its header says {expected}")));
        }
        Ok(Self { path: path.to_owned(), file, header, data_start })
    }
}
