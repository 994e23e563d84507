exports_files(["qemu-x86_64"])
