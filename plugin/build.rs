fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = ["deviceplugin", "podresources", "pluginregistration", "dra", "drahealth"];
    let descriptors = protox::compile(files.map(|name| format!("{name}.proto")), ["proto"])?;
    Ok(tonic_prost_build::configure().build_transport(false).compile_fds(descriptors)?)
}
