"""The manual's examples, links and messages; and the schemas and completion that editors and shells use."""

import json
import os
import re

import jsonschema
import pytest

from lowres.config.json_schema import profile_schema, stage_schema
from lowres.config.loading import load_profile, load_stage
from lowres.config.profile import Profile
from lowres.config.schema import dotted_keys
from lowres.config.stage import Stage
from lowres.config.yaml_files import parse_yaml, read_yaml
from tests.support.project import REPOSITORY

PAGES = [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md"), *REPOSITORY.glob("recipes/*/*.md")]
EXAMPLES = {
    f"{page.name}-{number}": text
    for page in sorted(PAGES)
    for number, text in enumerate(re.findall(r"```yaml\n(.*?)```", page.read_text(), re.S))
}
BASE = "model: {encoder: a/b, llm: c/d}\ntrain: projector\ndata: {train: x}\noutput_dir: out\n"


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_yaml_example_loads(name, tmp_path):
    text, path = EXAMPLES[name], tmp_path / "example.yaml"
    values = parse_yaml(text)[0]
    is_profile = bool(values.keys() & Profile.model_fields.keys())
    jsonschema.validate(values, profile_schema() if is_profile else stage_schema())
    (tmp_path / "stage1.yaml").write_text(BASE)
    # A few keys are shown without the rest of their stage.
    path.write_text(text if is_profile or "output_dir" in values else f"extends: stage1.yaml\n{text}")
    loaded = load_profile(str(path)).profile if is_profile else load_stage(path, need_data=False).stage
    assert values.keys() - {"extends"} <= loaded.model_fields_set


def test_the_schemas_take_what_is_shipped_and_refuse_mistakes(project):
    stage, profile = (json.loads(project.lowres("schema", kind).stdout) for kind in ("stage", "profile"))
    for pattern, schema in {"recipes/*/*.yaml": stage, "profiles/*.yaml": profile}.items():
        for path in REPOSITORY.glob(pattern):
            jsonschema.validate(read_yaml(path).values, schema)
    for mistake in ({"lr": 1}, {"train": ["lm"]}, {"batch_size": 0}, {"data": {"train": [{"wieght": 2}]}}):
        assert not jsonschema.Draft202012Validator(stage).is_valid(mistake)
    for mistake in ({"zero_stage": 4}, {"tuning": "auto"}, {"slurm": {"queue": "a"}}):
        assert not jsonschema.Draft202012Validator(profile).is_valid(mistake)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("laun", ["launch"]), ("launch --profile 4x", ["4x16g-v100", "4x24g"]), ("init wa", ["wakeword"])],
)
def test_the_shell_completes(project, typed, offered):
    asking = {
        "_LOWRES_COMPLETE": "complete_bash",
        "COMP_WORDS": f"lowres {typed}",
        "COMP_CWORD": str(len(typed.split())),
    }
    assert project.lowres(env=os.environ | asking).stdout.split() == offered


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            assert not anchor or anchor in anchors(target), (page, name, anchor)


def test_every_key_is_in_the_manual():
    manual = "".join(page.read_text() for page in REPOSITORY.glob("docs/*.md"))
    keys = [*dotted_keys(Stage), *dotted_keys(Profile)]
    assert [key for key in keys if not re.search(rf"[`.]{key.rpartition('.')[2]}[`.]", manual)] == []


def test_troubleshooting_quotes_real_messages():
    source = "".join(path.read_text() for path in REPOSITORY.glob("lowres/**/*.py"))
    cells = re.findall(r"^\| (`.*?) \|", (REPOSITORY / "docs/troubleshooting.md").read_text(), re.M)
    assert len(cells) > 20
    assert [quote for cell in cells for quote in re.findall("`(.*?)`", cell) if quote not in source] == []


def test_every_source_path_exists():
    # A path in backticks starts from the repository, the package or the page's folder. Its first part or its suffix
    # tells it from the paths of users' files, such as `final/model.json`.
    package = REPOSITORY / "lowres"
    folders = {"lowres", "docs", "profiles", "recipes", "scripts", "tests"}
    missing = [
        (str(page.relative_to(REPOSITORY)), path)
        for page in PAGES
        for path in re.findall(r"(?<=[` ])[\w.*-]+/[\w./*-]*(?=[` ])", " ".join(_code_spans(page)))
        if path.partition("/")[0] in folders or path.endswith(".py")
        if not any(any(root.glob(path)) for root in (REPOSITORY, package, page.parent))
    ]
    assert missing == []


def _code_spans(page):
    return re.findall(r"`[^`]+`", re.sub(r"```.*?```", "", page.read_text(), flags=re.S))
