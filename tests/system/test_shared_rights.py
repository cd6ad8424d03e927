"""Rights, names and secrets, as real Unix users meet them on the command line."""


def test_each_user_has_their_own_jobs_and_only_an_admin_changes_another_s(lab):
    alice, bob, carol = lab.alice, lab.bob, lab.carol
    hers, his = (user("submit", "--hold", "--name", "mine", "--", "true").stdout.strip() for user in (alice, bob))

    assert "belongs to alice. Only its owner or an admin can change it" in bob.refusal("release", hers)
    jobs = bob.write("jobs.yaml", "queues: {mine: {}}\njobs: [{command: [id], queue: mine}]")
    assert "Only an admin can change quotas" in bob.refusal("submit", "--dry-run", jobs)
    assert bob.json("cancel", "mine")["jobs"][0]["id"] == his
    carol("cancel", "--force", "alice/mine")
    assert "cancelled by carol at" in alice("show", "mine").stdout


def test_after_a_success_a_rerun_has_the_given_variables_and_the_caller_s_others(lab):
    command = "--name", "secret", "--env", "GIVEN=kept", "--", "sh", "-c", "echo $GIVEN $TOKEN"
    assert lab.alice("run", *command, env={"TOKEN": "old"}).stdout == "kept old\n"

    assert "Only its owner can run it again" in lab.carol.refusal("rerun", "alice/secret")
    assert "your present environment" in lab.alice("rerun", "secret", env={"TOKEN": "new"}).stderr
    assert lab.alice("logs", "--follow", "secret").stdout == "kept new\n"
