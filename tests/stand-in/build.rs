fn main() {
    // Once a library of this name is loaded, `dlopen("libcuda.so")` returns it. The file has another
    // name because Cargo puts its folder on the search path, where it would hide a real driver.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so");
}
