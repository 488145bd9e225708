//! The messages and service of the cluster bus.

tonic::include_proto!("keelkv.bus");
