fn main() {
    println!("cargo:rerun-if-changed=src/host/clients/long_double.c");
    cc::Build::new().file("src/host/clients/long_double.c").compile("long_double");
}
