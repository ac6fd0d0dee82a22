"""Hash the syntax trees of a module and its transitive imports, ignoring comments and formatting. No code is run."""

import ast
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from stillhouse.files import hash_file, hash_value, read_json, write_json
from stillhouse.layout import ProjectLayout

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
# A wheel carries the checkout's stages/ and params.yaml inside the package.
TEMPLATE_DIRECTORY = (
    PACKAGE_DIRECTORY / "_template" if (PACKAGE_DIRECTORY / "_template").is_dir() else PACKAGE_DIRECTORY.parents[1]
)
# Calls whose literal arguments are messages for the user, and cannot affect a result.
MESSAGE_FUNCTIONS = (
    *("print", "logger.info", "logger.warning", "format_error_list"),
    *("UserError", "DivergenceError", "UnreadableImageError", "ValueError"),
)

type ModuleName = Sequence[str]  # the components of a dotted name


def get_script_path(script: str) -> Path:
    return TEMPLATE_DIRECTORY / "stages" / f"{script}.py"


def get_stage_code_hash(layout: ProjectLayout, script: str, modules: Sequence[str], include_messages: bool) -> str:
    """Combine the hashes of `hash_stage_code`. Parsing is slow, so this is cached until a source file changes."""
    cache_path = layout.cache_directory / "hashes" / f"{hash_value([script, modules, include_messages])}.json"
    source_hash = hash_source_files(script)
    if code_hash := read_json(cache_path, {}).get(source_hash):
        return code_hash
    code_hash = hash_value(sorted(hash_stage_code(script, modules, include_messages).values()))
    if hash_source_files(script) == source_hash:  # or a file was edited while it was parsed
        write_json(cache_path, {source_hash: code_hash})
    return code_hash


def hash_source_files(script: str) -> str:
    """Hash the names and the bytes of all the files that `hash_stage_code` might read for `script`."""
    files = [get_script_path(script)]
    for directory, subdirectories, names in PACKAGE_DIRECTORY.walk(follow_symlinks=True):
        subdirectories[:] = sorted(set(subdirectories) - {"__pycache__"})
        files += [directory / name for name in sorted(names) if name.endswith((".py", ".html"))]
    digest = hashlib.sha256()
    for file in filter(Path.is_file, files):  # an editor's lock file is a dangling symlink
        digest.update(ascii((file.parent.name, file.name)).encode() + hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


def hash_stage_code(script: str, modules: Iterable[str], include_messages: bool) -> dict[Path, str]:
    """Return the hash of a stage's script, of each module of this package that it imports, and of their HTML files.

    Args:
        script: The name of a script in stages/, without its extension.
        modules: Dotted names of the modules that the stage imports dynamically.
        include_messages: Whether to hash the text of error and log messages. If False, rewording one retrains nothing.
    """
    script_path = get_script_path(script)
    script_hash, static_imports = parse_module(script_path.read_bytes(), (), include_messages)
    imports = [*static_imports, *(name.split(".") for name in modules)]
    hashes = {script_path: script_hash} | hash_imported_modules(
        imports, PACKAGE_DIRECTORY.parent, "stillhouse", include_messages
    )
    for directory in {file.parent for file in hashes}:
        hashes |= {page: hash_file(page) for page in directory.glob("*.html")}
    return hashes


def hash_imported_modules(
    modules: Iterable[ModuleName], root: Path, package: str = "", include_messages: bool = True
) -> dict[Path, str]:
    """Hash `modules` and their transitive imports under `root`. If `package` is given, follow only its modules."""
    # modulefinder would do this, but it crashes on a directory without __init__.py.
    hashes: dict[Path, str] = {}
    pending = list(modules)
    visited = set()
    while pending:
        module = tuple(pending.pop())
        if module in visited or (package and module[0] != package):
            continue
        visited.add(module)
        for file in iter_module_files(module, root):
            if file not in hashes:
                hashes[file], imports = parse_module(file.read_bytes(), file.relative_to(root).parts, include_messages)
                pending += imports
    return hashes


def iter_module_files(module: ModuleName, root: Path) -> Iterator[Path]:
    """Yield the files under `root` that importing `module` executes, including those of its parent packages."""
    for depth in range(1, len(module) + 1):
        stem = root.joinpath(*module[:depth])
        yield from filter(Path.is_file, (stem.with_suffix(".py"), stem / "__init__.py"))


@lru_cache(1024)
def parse_module(source: bytes, path_parts: tuple[str, ...], include_messages: bool) -> tuple[str, list[ModuleName]]:
    """Return the hash of `source` and the modules that it imports. Relative imports resolve against `path_parts`."""
    keeps_docstrings = b"__doc__" in source or b"getdoc" in source
    tree = AstNormalizer(include_messages, keeps_docstrings).visit(ast.parse(source, "/".join(path_parts)))
    imports: list[ModuleName] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = list(path_parts[: -node.level])  # empty for an absolute import, whose level is 0
            if node.module:
                package += node.module.split(".")
            imports += [[*package, alias.name] for alias in node.names]  # each name may be a module
    return hash_value(serialize_tree(tree)), imports


def serialize_tree(value: object) -> object:
    """Convert a syntax tree to JSON values that, unlike `ast.dump` and `ast.unparse`, are the same on every Python.

    Empty fields are omitted, since the fields that a Python release adds are empty for existing syntax.
    """
    if isinstance(value, ast.Constant):
        return ascii(value.value)
    if isinstance(value, ast.AST):
        fields = {name: serialize_tree(field) for name, field in ast.iter_fields(value) if field}
        return [type(value).__name__, fields]
    return list(map(serialize_tree, value)) if isinstance(value, list) else value


class AstNormalizer(ast.NodeTransformer):
    """Removes docstrings and `if TYPE_CHECKING` blocks and, unless `include_messages`, messages and descriptions."""

    def __init__(self, include_messages: bool, keeps_docstrings: bool) -> None:
        self.include_messages = include_messages
        self.keeps_docstrings = keeps_docstrings

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        is_docstring = isinstance(node.value, ast.Constant)
        return None if is_docstring and not self.keeps_docstrings else self.generic_visit(node)

    def visit_If(self, node: ast.If) -> ast.AST | None:
        is_type_checking = isinstance(node.test, ast.Name) and node.test.id == "TYPE_CHECKING"
        return None if is_type_checking and not node.orelse else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if not self.include_messages and get_callee_name(node) in MESSAGE_FUNCTIONS:
            for argument in node.args:
                parts = argument.values if isinstance(argument, ast.JoinedStr) else [argument]
                for part in parts:
                    if isinstance(part, ast.Constant):
                        part.value = ""
        if not self.include_messages and get_callee_name(node) == "Field":
            node.keywords = [keyword for keyword in node.keywords if keyword.arg != "description"]
        return self.generic_visit(node)


def get_callee_name(call: ast.Call) -> str | None:
    """Return "f" for `f()`, "a.f" for `a.f()`, and None for any other call."""
    match call.func:
        case ast.Name(id=name):
            return name
        case ast.Attribute(value=ast.Name(id=owner), attr=name):
            return f"{owner}.{name}"
    return None
