//! Stands in for `protobuf-build` in raft's build script, so that building needs no protoc.
//!
//! It offers only the calls which that script makes.

use std::path::PathBuf;
use std::{env, fs};

use protobuf_codegen_pure::{Codegen, Customize};

#[derive(Default)]
pub struct Builder {
    proto_dir: PathBuf,
    includes: Vec<String>,
}

impl Builder {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn search_dir_for_protos(&mut self, dir: &str) -> &mut Self {
        self.proto_dir = dir.into();
        self
    }

    pub fn includes<T: ToString>(&mut self, includes: &[T]) -> &mut Self {
        self.includes = includes.iter().map(T::to_string).collect();
        self
    }

    /// The pure generator has Google's own .proto files built in.
    pub fn include_google_protos(&mut self) -> &mut Self {
        self
    }

    pub fn generate(&self) {
        let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("run by cargo")).join("protos");
        fs::create_dir_all(&out_dir).expect("OUT_DIR is writable");
        Codegen::new()
            .out_dir(&out_dir)
            .includes(&self.includes)
            .input(self.proto_dir.join("eraftpb.proto"))
            .customize(Customize { carllerche_bytes_for_bytes: Some(true), ..Customize::default() })
            .run()
            .expect("eraftpb.proto compiles");
        fs::write(out_dir.join("mod.rs"), "pub mod eraftpb;\n").expect("OUT_DIR is writable");
    }
}
