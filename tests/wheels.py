"""Small real wheels, for upgrades that need no index."""

import zipfile


def write_wheel(folder, name, version, *requires, tag="py3-none-any", python=">=3.8"):
    """Write a wheel with one module, which has the distribution's name, and return its path."""
    module = name.replace("-", "_")
    about = [f"Name: {name}", f"Version: {version}", f"Requires-Python: {python}"]
    about += [f"Requires-Dist: {each}" for each in requires]
    info = f"{module}-{version}.dist-info"
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{module}-{version}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{module}.py", f"VERSION = {version!r}\n")
        if name == "edgeship":  # A device looks for these files.
            wheel.writestr("agent/__init__.py", "")
            wheel.writestr("sdk/__init__.py", "")
        wheel.writestr(f"{info}/METADATA", "\n".join(["Metadata-Version: 2.1", *about, ""]))
        wheel.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path
