fn main() -> Result<(), std::env::VarError> {
    println!("cargo::rerun-if-changed=layout.ld");
    println!("cargo::rustc-link-arg-bins=-T{}/layout.ld", std::env::var("CARGO_MANIFEST_DIR")?);
    Ok(())
}
