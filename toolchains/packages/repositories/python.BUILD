package(default_visibility = ["//visibility:public"])

exports_files([
    "bin/python3.11",
    "licenses/python/LICENSE",
])

filegroup(
    name = "files",
    srcs = glob(
        [
            "lib/*.so.*",
            "lib/python3.11/**/*.py",
            "lib/python3.11/lib-dynload/*.so",
        ],
        exclude = [
            "lib/python3.11/idlelib/**",
            "lib/python3.11/lib2to3/**",
            "lib/python3.11/site-packages/**",
            "lib/python3.11/tkinter/**",
            "lib/python3.11/turtledemo/**",
        ],
    ),
)
