"""Writes the GBSG2 trial as three sites would export it, and gives each site's flags.

The trial is the German Breast Cancer Study Group's, of hormonal treatment in 686 women with
node-positive breast cancer (Schumacher et al., 1994; Sauerbrei and Royston, 1999). The rows are the
copy that comes with lifelines. The sites, the patients' numbers and the dates are made up, but the
days between each patient's dates are the trial's.
"""

import contextlib
import sqlite3

import pandas as pd
from lifelines.datasets import load_gbsg2


def trial():
    """All the rows, in the study's common form."""
    names = {"tgrade": "grade", "pnodes": "nodes", "tsize": "size", "cens": "relapsed"}
    rows = load_gbsg2().rename(columns=names | {"time": "days"})
    entered = pd.Timestamp("1984-07-01") + pd.to_timedelta(rows.index * 37 % 1979, "D")
    return rows.assign(
        site=[("north", "east", "south")[number % 3] for number in rows.index],
        patient=[f"{number:05}" for number in rows.index],
        treated=(rows["horTh"] == "yes").astype(int),
        entered=entered,
        seen=entered + pd.to_timedelta(rows["days"].to_numpy(), "D"),
    )


def north(rows, folder):
    """A German CSV file, with semicolons, decimal commas and local dates."""
    export = {
        "Pat.-Nr.": rows["patient"],
        "Alter": rows["age"],
        "Tumorgröße (cm)": rows["size"] / 10,
        "Grading": rows["grade"].map({"I": "G1", "II": "G2", "III": "G3"}),
        "Lymphknoten": rows["nodes"],
        "Tamoxifen": rows["treated"].map({0: "nein", 1: "ja"}),
        "Aufnahme": rows["entered"].dt.strftime("%d.%m.%Y"),
        "Letzter Kontakt": rows["seen"].dt.strftime("%d.%m.%Y"),
        "Rezidiv": rows["relapsed"].map({0: "nein", 1: "ja"}),
    }
    path = folder / "export.csv"
    pd.DataFrame(export).to_csv(path, sep=";", decimal=",", index=False, encoding="cp1252")
    query = """
        SELECT "Alter" AS age, round(10 * "Tumorgröße (cm)") AS size, Lymphknoten AS nodes,
            CASE Grading WHEN 'G1' THEN 'I' WHEN 'G2' THEN 'II' WHEN 'G3' THEN 'III' END AS grade,
            (Tamoxifen = 'ja')::INTEGER AS treated, (Rezidiv = 'ja')::INTEGER AS relapsed,
            Aufnahme AS entered, "Letzter Kontakt" AS seen
        FROM export
    """
    return [f"--data=patients={path}", "--encoding=cp1252", f"--query={query}"]


def east(rows, folder):
    """A workbook that has the study's columns, in its own spelling and below a title."""
    columns = ["patient", "age", "size", "grade", "nodes", "treated", "entered", "seen", "relapsed"]
    export = rows[columns].assign(grade=rows["grade"].str.lower()).rename(columns=str.title)
    path = folder / "cohort.xlsx"
    with pd.ExcelWriter(path) as workbook:
        export.to_excel(workbook, sheet_name="Cohort", startrow=2, index=False)
        workbook.sheets["Cohort"]["A1"] = "Breast cancer cohort"
        workbook.book.create_sheet("Notes")["A1"] = "Sizes are in mm."
    return [f"--data=patients={path}", "--table=Cohort", "--skip-rows=2"]


def south(rows, folder):
    """A registry's database, with the follow-up in a table of its own and American dates."""
    dates = {name: rows[name].dt.strftime("%m/%d/%Y") for name in ("entered", "seen")}
    rows = rows.assign(**dates, status=rows["relapsed"].map({0: "free", 1: "event"}))
    path = folder / "registry.sqlite"
    with contextlib.closing(sqlite3.connect(path)) as database:
        cases = rows[["patient", "age", "size", "grade", "nodes", "horTh", "entered"]]
        cases.to_sql("cases", database, index=False, if_exists="replace")
        visits = rows[["patient", "seen", "status"]][::-1]
        visits.to_sql("last_visits", database, index=False, if_exists="replace")
    query = """
        SELECT age, size, grade, nodes, horTh = 'yes' AS treated, entered, seen,
            status = 'event' AS relapsed
        FROM cases JOIN last_visits USING (patient)
    """
    return [f"--data=patients={path}", "--date-order=mdy", f"--query={query}"]


def write(folder):
    """For each site, the flags with which its worker serves its export."""
    rows, sites = trial(), (north, east, south)
    return {site.__name__: site(rows[rows["site"] == site.__name__], folder) for site in sites}
