//! Fakes USB serial adapters: their nodes in the cluster's /dev, and their directories in sysfs.

use std::path::Path;

use crate::cluster::sh;

/// Plugs a CH340 into a port. It gets ttyUSB`minor`, the link /dev/`name`, and a raw node. `name` is its serial number.
pub fn plug(root: &Path, port: u32, name: &str, minor: u32) {
    let root = root.display();
    sh(&format!(
        "cd {root}; device=sys/devices/usb1/1-{port}; tty=$device/1-{port}:1.0/ttyUSB{minor}/tty/ttyUSB{minor}
         mkdir -p $tty sys/dev/char sys/bus/usb/devices /dev/bus/usb/001
         for file in idVendor=1a86 idProduct=7523 serial={name} busnum=1 devnum={port}; do echo ${{file#*=}} >$device/${{file%=*}}; done
         ln -s ../../../$tty sys/dev/char/188:{minor}; ln -s ../../../$device sys/dev/char/189:{port}
         ln -s ../../../../$device sys/bus/usb/devices/1-{port}
         mknod /dev/bus/usb/001/{port:03} c 189 {port}; mknod /dev/ttyUSB{minor} c 188 {minor}; ln -s ttyUSB{minor} /dev/{name}"
    ));
}

/// Removes what `plug` made.
pub fn unplug(root: &Path, port: u32, name: &str, minor: u32) {
    sh(&format!(
        "cd {}; rm -r /dev/{{{name},ttyUSB{minor},bus/usb/001/{port:03}}} sys/dev/char/{{188:{minor},189:{port}}} \
         sys/{{bus/usb/devices,devices/usb1}}/1-{port}",
        root.display()
    ));
}
