//! Chooses the device and its kernels.

use std::str::FromStr;
use std::sync::Arc;

use candle_core::{DType, Device};

use super::{Kernel, Ops, TensorOps};
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeviceChoice {
    /// A GPU if this build supports one and one is present, and the CPU otherwise.
    #[default]
    Auto,
    Cpu,
    Cuda(usize),
    Metal,
}

impl FromStr for DeviceChoice {
    type Err = String;

    fn from_str(name: &str) -> std::result::Result<Self, String> {
        match name {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            "metal" => Ok(Self::Metal),
            _ => (name.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()).map(Self::Cuda))
                .ok_or_else(|| "expected auto, cpu, cuda, cuda:N or metal".into()),
        }
    }
}

/// The ops for `device`. On the CPU they use the best kernel that it can run, unless `kernel` names another.
pub fn open(device: DeviceChoice, kernel: Option<&str>) -> Result<Arc<dyn Ops>> {
    match device {
        DeviceChoice::Auto => {
            gpu("cuda", Device::new_cuda(0)).or_else(|_| gpu("metal", Device::new_metal(0))).or_else(|_| cpu(kernel))
        }
        DeviceChoice::Cpu => cpu(kernel),
        DeviceChoice::Cuda(ordinal) => gpu("cuda", Device::new_cuda(ordinal)),
        DeviceChoice::Metal => gpu("metal", Device::new_metal(0)),
    }
}

fn gpu(feature: &str, device: candle_core::Result<Device>) -> Result<Arc<dyn Ops>> {
    use candle_core::Error::{NotCompiledWithCudaSupport, NotCompiledWithMetalSupport};
    match device {
        Ok(device) => Ok(Arc::new(TensorOps::new(device, DType::BF16))),
        Err(NotCompiledWithCudaSupport | NotCompiledWithMetalSupport) => {
            Err(Error::Device(format!("this build has no {feature} support; build with `--features {feature}`")))
        }
        Err(cause) => Err(Error::Device(format!("cannot open the {feature} device: {cause}"))),
    }
}

fn cpu(wanted: Option<&str>) -> Result<Arc<dyn Ops>> {
    let available = Kernel::available();
    match (available.iter().find(|kernel| wanted.is_none_or(|name| name == kernel.name())), wanted) {
        (Some(kernel), _) => kernel.ops(),
        (None, None | Some(TensorOps::NAME)) => Ok(Arc::new(TensorOps::new(Device::Cpu, DType::F32))),
        (None, Some(name)) => {
            let names: Vec<_> = available.iter().map(|kernel| kernel.name()).chain([TensorOps::NAME]).collect();
            Err(Error::Device(format!("this CPU cannot run a kernel named `{name}`; it has {}", names.join(", "))))
        }
    }
}
