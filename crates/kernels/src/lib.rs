//! GPU kernels, written once for every device.
