//! Finds libhalotile.so: in `$HALOTILE_LIBRARY_DIR`, or else where pkg-config says.

use std::{env, path::PathBuf, process::Command};

fn folder_from_pkg_config() -> Option<PathBuf> {
    let output =
        Command::new("pkg-config").args(["--variable=libdir", "halotile"]).output().ok()?;
    let text = String::from_utf8(output.stdout).ok()?;
    // pkg-config escapes spaces for a shell.
    output.status.success().then(|| text.trim_end().replace("\\ ", " ").into())
}

fn main() {
    println!("cargo:rerun-if-env-changed=HALOTILE_LIBRARY_DIR");
    println!("cargo:rerun-if-env-changed=PKG_CONFIG_PATH");
    let folder =
        env::var_os("HALOTILE_LIBRARY_DIR").map(PathBuf::from).or_else(folder_from_pkg_config).expect(
            "halotile is not installed. Run `make install PREFIX=DIR` and put DIR/lib/pkgconfig in \
             PKG_CONFIG_PATH, or set HALOTILE_LIBRARY_DIR to the folder of libhalotile.so",
        );
    assert!(
        folder.join("libhalotile.so").exists(),
        "{} has no libhalotile.so. Set HALOTILE_LIBRARY_DIR to the whole path of a folder that has",
        folder.display()
    );
    println!("cargo:rustc-link-search=native={}", folder.display());
    println!("cargo:rustc-link-lib=dylib=halotile");
}
