"""The reference for C and C++, from the declarations and comments in include/taper.

A comment describes the declarations below it, up to the next comment or blank line. A comment at the end of a
line describes that line alone.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import tree_sitter_cpp
from tree_sitter import Language, Node, Parser

from .pages import ROOT, Page, code_block, escaped, promised, prose, table

TYPES = ("class_specifier", "struct_specifier", "union_specifier", "enum_specifier")
NAMES = ("identifier", "field_identifier", "type_identifier", "destructor_name")


@dataclass
class Declaration:
    names: list[str]  # Qualified. A line such as `int a, b;` has several.
    code: str
    is_value: bool = False  # A data member or an enumerator, which is shown in a table.
    is_enumerator: bool = False
    members: list["Group"] = field(default_factory=list)


@dataclass
class Group:
    """The declarations that one comment describes."""

    comment: str
    declarations: list[Declaration]


def text_of(node: Node | None) -> str:
    return node.text.decode() if node and node.text else ""


def without_markers(comment: str) -> str:
    return re.sub(r"(?m)^ *(//|/\*|\*(?!/)) ?| *\*/$", "", comment)


def declared_name(declarator: Node) -> str:
    """Finds the name inside a declarator such as `*name(int)` or `name = 0`."""
    if declarator.type == "operator_cast":
        return " ".join(text_of(declarator).partition("(")[0].split())
    if declarator.type == "operator_name":
        return "operator " + text_of(declarator).removeprefix("operator").strip()
    if declarator.type in NAMES or not declarator.named_children:
        return text_of(declarator)
    return declared_name(declarator.child_by_field_name("declarator") or declarator.named_children[0])


def is_function(declarator: Node) -> bool:
    return declarator.type == "function_declarator" or any(
        is_function(child) for child in declarator.named_children if child.type.endswith("declarator")
    )


class Header:
    """The public declarations of one header."""

    def __init__(self, text: str) -> None:
        text = re.sub(r"(?s)#ifdef __cplusplus.*?#endif", "", text)
        self.source = re.sub(r"(?m)^#.*", "", text).encode()
        # The grammar has no rule for a default argument of `{}`. The stand-in keeps every offset.
        parsed = self.source.replace(b"= {}", b"= 0 ")
        root = Parser(Language(tree_sitter_cpp.language())).parse(parsed).root_node
        self.summary = without_markers(text[: text.index("\n#")])
        self.groups = self.groups_in(root, scope="", is_public=True)

    def groups_in(self, body: Node, scope: str, is_public: bool) -> list[Group]:
        groups: list[Group] = []
        comment: list[str] = []
        open_group: Group | None = None  # The group that a declaration on the next line would join.
        last_row = -2
        for node in body.named_children:
            rows_down = node.start_point.row - last_row
            last_row = node.end_point.row
            if rows_down > 1:
                comment = []
                open_group = None
            if node.type == "comment" and rows_down == 0:
                if open_group:
                    groups.append(Group(without_markers(text_of(node)), [open_group.declarations.pop()]))
                open_group = None
            elif node.type == "comment":
                comment.append(without_markers(text_of(node)))
                open_group = None
            elif node.type == "access_specifier":
                is_public = text_of(node) == "public"
            elif node.type == "namespace_definition":
                inner = f"{scope}{text_of(node.child_by_field_name('name'))}::"
                groups += self.groups_in(node.named_children[-1], inner, is_public=True)
            elif is_public:
                if open_group is None:
                    open_group = Group("\n".join(comment), [])
                    groups.append(open_group)
                    comment = []
                open_group.declarations.append(self.declaration(node, scope))
        return [group for group in groups if group.declarations]

    def declaration(self, whole: Node, scope: str) -> Declaration:
        node = whole
        while node.type in ("template_declaration", "linkage_specification"):
            node = node.named_children[-1]
        kind = node if node.type in TYPES else node.child_by_field_name("type")
        if kind and kind.type in TYPES and (body := kind.child_by_field_name("body")):
            name = text_of(kind.child_by_field_name("name"))
            inner = f"{scope}{name}::" if name else scope
            members = self.groups_in(body, inner, is_public=kind.type != "class_specifier")
            variables = [declared_name(each) for each in node.children_by_field_name("declarator")]
            if node.type == "type_definition" or not variables:
                return Declaration([scope + name], self.code(whole, body), members=members)
            is_member = node.type == "field_declaration"
            return Declaration([scope + each for each in variables], self.code(whole), is_member)
        if node.type in ("alias_declaration", "enumerator"):
            is_enumerator = node.type == "enumerator"
            name = scope + text_of(node.child_by_field_name("name"))
            return Declaration([name], self.code(whole), is_enumerator, is_enumerator)
        declarators = node.children_by_field_name("declarator")
        bodies = [c for c in node.children if c.type in ("field_initializer_list", "compound_statement")]
        return Declaration(
            [scope + declared_name(each) for each in declarators],
            self.code(whole, bodies[0]) + ";" if bodies else self.code(whole),
            is_value=node.type == "field_declaration" and not any(map(is_function, declarators)),
        )

    def code(self, node: Node, until: Node | None = None) -> str:
        """Returns a declaration's source up to its body, without the indentation of its scope."""
        text = self.source[node.start_byte : until.start_byte if until else node.end_byte].decode()
        return text.strip().replace("\n" + " " * node.start_point.column, "\n")


def kept(groups: list[Group], is_promised: Callable[[str], bool]) -> Iterator[Group]:
    """Leaves out the declarations that are not promised, and deleted functions."""
    for group in groups:
        declarations = [
            each
            for each in group.declarations
            if any(map(is_promised, each.names)) and not each.code.endswith("= delete;")
        ]
        if declarations:
            yield Group(group.comment, declarations)


def heading(group: Group) -> str:
    names = list(dict.fromkeys(name for each in group.declarations for name in each.names if name))
    if not names:  # An enumeration of C's has no name, so its first value stands for it.
        return group.declarations[0].members[0].declarations[0].names[0] + ", ..."
    return ", ".join(names) if len(names) <= 2 else f"{names[0]}, ..."


def write(
    page: Page, groups: list[Group], language: str, is_promised: Callable[[str], bool], depth: int = 0
) -> None:
    """Adds the groups to the page. Data members and enumerators become one table, at the start."""
    rows = []
    others = []
    for group in kept(groups, is_promised):
        declarations = group.declarations
        # An enumerator's name may be all that there is to say of it.
        if group.comment or declarations[0].is_enumerator:
            page.described.update(name for each in declarations for name in each.names)
        if declarations[0].is_value:
            codes = [f"`{' '.join(each.code.split()).rstrip(';')}`" for each in declarations]
            rows.append([", ".join(codes), escaped(" ".join(group.comment.split()))])
        else:
            others.append(group)
    if rows:
        page.add(table(["Member", "Meaning"], rows))
    for group in others:
        if depth == 0:
            page.add(f"## {escaped(heading(group))}")
        page.add(code_block(language, [each.code for each in group.declarations]))
        page.add(prose(group.comment, language))
        for declaration in group.declarations:
            write(page, declaration.members, language, is_promised, depth + 1)


def header_page(page: Page, name: str, language: str, is_promised: Callable[[str], bool]) -> Page:
    header = Header((ROOT / "include/taper" / name).read_text())
    page.add(code_block(language, [f"#include <taper/{name}>"]), prose(header.summary, language))
    write(page, header.groups, language, is_promised)
    return page


def c_pages() -> list[Page]:
    """Everything in the C headers is promised."""
    return [
        header_page(Page("c.md", "C API"), "c_api.h", "c", lambda name: True),
        header_page(Page("c-text.md", "C API for text"), "text/c_api.h", "c", lambda name: True),
    ]


def page_file(header: str) -> str:
    return f"cpp/{header.removesuffix('.h').replace('/', '_')}.md"


def cpp_pages() -> list[Page]:
    names = set(promised("c++"))
    folder = ROOT / "include/taper"
    headers = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.h"))
    pages = [
        header_page(Page(page_file(name), f"taper/{name}"), name, "cpp", names.__contains__)
        for name in headers
        if not name.endswith("c_api.h")
    ]
    for page in pages:
        # A namespace is accounted for by its members.
        for name in list(page.described):
            page.described.update(name[: match.start()] for match in re.finditer("::", name))
    return pages
