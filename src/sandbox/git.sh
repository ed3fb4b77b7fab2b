#!/bin/sh
# First on the PATH as `git`. Makes the working copy a repository at the first call, and then runs the image's git.
# The one commit holds the package as it came, whatever has been edited since.

if [ -z "$PIER_GIT" ] || [ -z "$PIER_WORKING_COPY" ] || [ -z "$PIER_ORIGINAL" ]; then
  # A program has cleared its environment, as tox does.
  set -f
  IFS=:
  for directory in $PATH /usr/local/bin /usr/bin /bin; do
    if [ -x "$directory/git" ] && ! [ "$directory/git" -ef "$0" ]; then exec "$directory/git" "$@"; fi
  done
  echo "git: not found" >&2
  exit 127
fi

make_repository() (
  set -e
  unset GIT_INDEX_FILE GIT_OBJECT_DIRECTORY GIT_COMMON_DIR GIT_DIR GIT_WORK_TREE
  export GIT_CONFIG_NOSYSTEM=1 GIT_CONFIG_GLOBAL=/dev/null
  # Fixed, so that the commit has the same id in every run.
  export GIT_AUTHOR_NAME=task GIT_AUTHOR_EMAIL=task@localhost GIT_AUTHOR_DATE='1600000000 +0000'
  export GIT_COMMITTER_NAME=task GIT_COMMITTER_EMAIL=task@localhost GIT_COMMITTER_DATE='1600000000 +0000'
  "$PIER_GIT" init --quiet --template= "$1"
  export GIT_DIR="$1/.git" GIT_WORK_TREE="$PIER_ORIGINAL"
  mkdir "$GIT_DIR/info" "$GIT_DIR/hooks"
  printf '%s\n' __pycache__/ .pytest_cache/ > "$GIT_DIR/info/exclude"
  cd "$PIER_ORIGINAL"
  # One pack takes less room and time than a file for each object.
  "$PIER_GIT" -c core.bigFileThreshold=1 -c core.compression=1 add --all --force

  # The task's own files are no part of the repository, whose instruction.md lies under another name.
  displaced='instruction.md\repository'
  "$PIER_GIT" update-index --force-remove instruction.md "$displaced"
  [ -e "$PIER_WORKING_COPY/submission/CONTRACT.md" ] || "$PIER_GIT" update-index --force-remove submission/CONTRACT.md
  if [ -e "$displaced" ] || [ -L "$displaced" ]; then
    cp -P -p "$displaced" "$1/instruction.md"
    (cd "$1" && GIT_WORK_TREE=$1 "$PIER_GIT" add --force instruction.md)
  fi

  cd "$PIER_WORKING_COPY"
  export GIT_WORK_TREE="$PIER_WORKING_COPY"
  tree=$("$PIER_GIT" write-tree)
  commit=$("$PIER_GIT" commit-tree -m 'Initial commit' "$tree")
  "$PIER_GIT" symbolic-ref HEAD refs/heads/main
  "$PIER_GIT" update-ref HEAD "$commit"
  "$PIER_GIT" update-index -q --refresh
  # Of several first calls at once, one wins.
  mv "$GIT_DIR" "$PIER_WORKING_COPY/" || [ -e "$PIER_WORKING_COPY/.git" ]
)

if [ -d "$PIER_WORKING_COPY" ] && ! [ -e "$PIER_WORKING_COPY/.git" ]; then
  # On the working copy's file system, so that the last step is a rename.
  unfinished=$PIER_WORKING_COPY.git.$$
  [ -w "${PIER_WORKING_COPY%/*}/" ] || unfinished=$PIER_WORKING_COPY/.git.$$
  trouble=$(PATH=$PATH:/usr/bin:/bin; make_repository "$unfinished" 2>&1 </dev/null)
  [ -e "$PIER_WORKING_COPY/.git" ] || printf 'git: cannot make the working copy a repository: %s\n' "$trouble" >&2
  (PATH=$PATH:/usr/bin:/bin; rm -rf "$unfinished")
fi
exec "$PIER_GIT" "$@"
