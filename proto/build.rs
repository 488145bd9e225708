fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=bus.proto");
    tonic_prost_build::configure()
        .bytes(".")
        .compile_fds(protox::compile(["bus.proto"], ["."])?)?;
    Ok(())
}
